# These loops are the cost of every transfer, and gcc's -O2 does not vectorise them.
$(BUILD)/obj/gpu/ops/qr/elements.o: override CFLAGS += -O3
