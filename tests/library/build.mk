# A cmocka program that test_c.py runs, since it needs a directory on a mount or off one.
TEST_PROGRAMS += $(BUILD)/tests/library/c_cases

BENCH_PROGRAMS += $(BUILD)/bench/views
$(BUILD)/bench/views: $(BUILD)/obj/scripts/bench/views.o $(BUILD)/lib/libspillfs.so
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $< -o $@ -L$(BUILD)/lib -lspillfs -Wl,-rpath,'$$ORIGIN/../lib'
