# Each fuzz_NAME.c is a libFuzzer target, and seeds_NAME.py writes its first inputs.
FUZZ_NAMES := $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ ?= $(FUZZ_NAMES)
FUZZ_SECONDS ?= 60
FUZZ_BUILD := build-fuzz
FUZZ_CFLAGS := -O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all

# `make test` needs no second build: it runs each target under a small driver of our own.
FUZZ_REPLAYERS := $(FUZZ_NAMES:%=$(BUILD)/tests/fuzz/replay_%)
TEST_PROGRAMS += $(FUZZ_REPLAYERS)
$(FUZZ_REPLAYERS): $(BUILD)/tests/fuzz/replay_%: $(BUILD)/obj/tests/fuzz/fuzz_%.o \
		$(BUILD)/obj/tests/fuzz/driver.o $(BUILD)/internal.a
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ -o $@ $(DAEMON_LIBS) $(LIBRARY_LIBS)

$(FUZZ_NAMES:%=$(BUILD)/fuzzers/%): $(BUILD)/fuzzers/%: $(BUILD)/obj/tests/fuzz/fuzz_%.o \
		$(BUILD)/internal.a
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -fsanitize=fuzzer $^ -o $@ $(DAEMON_LIBS) $(LIBRARY_LIBS)

# `make fuzz FUZZ='frames npy' FUZZ_SECONDS=600`. Corpora and failing inputs stay in build-fuzz.
.PHONY: fuzz fuzz-programs
fuzz: $(FUZZ:%=fuzz-run-%)
fuzz-programs: setup-test all
	$(MAKE) CC=clang BUILD=$(FUZZ_BUILD) CFLAGS='$(FUZZ_CFLAGS)' $(FUZZ:%=$(FUZZ_BUILD)/fuzzers/%)
fuzz-run-%: fuzz-programs
	@mkdir -p $(FUZZ_BUILD)/corpus/$*
	PYTHONPATH=.:fs/python SPILLFS_BUILD=$(BUILD) SPILLFS_LIBRARY=$(BUILD)/lib/libspillfs.so \
		$(PYTHON) tests/fuzz/seeds_$*.py $(FUZZ_BUILD)/corpus/$*
	$(FUZZ_BUILD)/fuzzers/$* -max_total_time=$(FUZZ_SECONDS) -timeout=20 -verbosity=0 \
		-print_final_stats=1 -artifact_prefix=$(FUZZ_BUILD)/$*- $(FUZZ_BUILD)/corpus/$*
