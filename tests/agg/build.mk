AGG_RIG := $(BUILD)/tests/agg/librig.so
TEST_PROGRAMS += $(AGG_RIG)

$(AGG_RIG): $(LIBRARY_OBJECTS) $(call objects,tests/agg/rig.c $(wildcard tests/device/libcuda/*.c))
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-Bsymbolic,--wrap=dlopen $^ -o $@ $(LIBRARY_LIBS)
