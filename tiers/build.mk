ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine)),)
$(BUILD)/obj/tiers/hash_avx2.o: override CFLAGS += -mavx2
endif
