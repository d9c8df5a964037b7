# Installs what is missing before anything is built. SETUP=no installs nothing.
setup = $(if $(filter no,$(SETUP)),:,scripts/setup/setup.sh $(DEPS) $(1))

.PHONY: setup setup-test setup-demo setup-bench setup-lint
setup:
	@$(call setup,build demo python test deb bench lint)
setup-test:
	@$(call setup,demo python test deb)
setup-demo:
	@$(call setup,demo)
setup-bench setup-lint: setup-%:
	@$(call setup,python $*)

# Make starts again after remaking an included file, and so sees what was just installed.
ifeq ($(filter no,$(SETUP))$(filter clean uninstall,$(MAKECMDGOALS)),)
include $(DEPS)/ready.mk
$(DEPS)/ready.mk: scripts/setup/packages.txt
	@$(call setup,build) && touch $@
endif

# Packages that were unpacked for a user without root.
UNPACKED := $(DEPS)/root
MULTIARCH := $(shell uname -m)-linux-gnu
UNPACKED_LIBS := $(UNPACKED)/usr/lib/$(MULTIARCH):$(UNPACKED)/lib/$(MULTIARCH):$(UNPACKED)/usr/lib
export PATH := $(PATH):$(DEPS)/bin:$(UNPACKED)/usr/bin:$(UNPACKED)/bin
ifneq ($(wildcard $(UNPACKED)),)
export LD_LIBRARY_PATH := $(UNPACKED_LIBS)$(addprefix :,$(LD_LIBRARY_PATH))
export LIBRARY_PATH := $(UNPACKED_LIBS)$(addprefix :,$(LIBRARY_PATH))
override CPPFLAGS += -isystem $(UNPACKED)/usr/include -isystem $(UNPACKED)/usr/include/$(MULTIARCH)
override LDFLAGS += -Wl,--disable-new-dtags,-rpath,$(UNPACKED_LIBS)
endif
