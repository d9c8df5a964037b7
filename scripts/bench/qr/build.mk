BENCH_PROGRAMS += $(BUILD)/bench/geqrf

$(BUILD)/bench/geqrf: $(call objects,scripts/bench/qr/geqrf.c $(call sources,gpu/device) \
		gpu/ops/qr/blas.c gpu/ops/qr/cuda_libraries.c)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ -o $@ -ldl -lm
