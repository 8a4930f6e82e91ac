#   make bench-jax         a jitted psum under `closeranks run --jax`, beside Gloo (BENCH_ARGS=--help)

.PHONY: bench-jax

bench-jax: $(NEWEST)/.closeranks
	$(BENCH_PYTHON) bench/suites/jax_psum.py $(BENCH_ARGS)
