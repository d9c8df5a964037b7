# These loops are the cost of every transfer, and -O2 does not vectorise them.
$(BUILD)/obj/gpu/ops/qr/elements.o: override CFLAGS += -ftree-vectorize -fvect-cost-model=dynamic -funswitch-loops
