# Linked as a user's program is, so that it sees only what the library exports.
TEST_PROGRAMS += $(BUILD)/tests/lore/count_bytes
$(BUILD)/tests/lore/count_bytes: $(BUILD)/obj/tests/lore/count_bytes.o $(BUILD)/lib/libspillfs.so
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $< -o $@ -L$(BUILD)/lib -lspillfs -Wl,-rpath,'$$ORIGIN/../../lib'

TEST_PROGRAMS += $(BUILD)/tests/lore/nvtx_listener.so
$(BUILD)/tests/lore/nvtx_listener.so: tests/lore/nvtx_listener.c
	@mkdir -p $(@D)
	$(CC) $(CUDA_CPPFLAGS) $(CFLAGS) $(LDFLAGS) -shared $< -o $@
