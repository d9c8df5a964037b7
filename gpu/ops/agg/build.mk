# The loops over a vector's columns are written for the vectoriser, which -O2 mostly leaves off.
$(BUILD)/obj/gpu/ops/agg/vector.o: override CFLAGS += -ftree-vectorize
