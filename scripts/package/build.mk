PREFIX ?= /usr/local
MANUALS := $(patsubst docs/man/%.scd,$(BUILD)/man/%,$(wildcard docs/man/*.scd))
package_settings = BUILD='$(BUILD)' DEPS='$(DEPS)' VERSION=$(VERSION) SONAME=$(SONAME)

.PHONY: manuals install uninstall deb
manuals: $(MANUALS)

$(BUILD)/man/%: docs/man/%.scd
	@mkdir -p $(@D)
	scdoc <$< >$@

install: all manuals
install uninstall:
	@$(package_settings) scripts/package/install.sh $@ "$$PREFIX" "$$DESTDIR"
install uninstall: export PREFIX := $(PREFIX)

deb: all manuals
	@$(call setup,deb)
	@$(package_settings) scripts/package/deb.sh
