# The loops over a vector are short and hot, and -O2 neither unrolls nor vectorises them.
$(BUILD)/obj/gpu/ops/agg/vector.o: override CFLAGS += -ftree-vectorize -funroll-loops
$(BUILD)/obj/gpu/ops/agg/table.o: override CFLAGS += -funroll-loops
