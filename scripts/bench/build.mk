# `make bench ROWS='write spill.columnar' BENCH_FLAGS='--runs 3'` runs some rows only.
.PHONY: bench bench-programs
bench-programs: all $(BENCH_PROGRAMS)

bench: setup-bench bench-programs
	@SPILLFS_BUILD=$(BUILD) $(PYTHON) scripts/bench/run.py $(BENCH_FLAGS) $(patsubst %,'%',$(ROWS))
