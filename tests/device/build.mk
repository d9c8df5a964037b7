STAND_IN := $(BUILD)/tests/device/libcuda/libcuda.so.1
TEST_PROGRAMS += $(STAND_IN)

# The driver's signatures are fixed, and the stand-in has no use for many of their parameters.
$(BUILD)/obj/tests/device/libcuda/%.o: override CFLAGS += -Wno-unused-parameter
$(STAND_IN): $(call objects,$(wildcard tests/device/libcuda/*.c))
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,libcuda.so.1 $^ -o $@
