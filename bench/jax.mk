#   make bench-jax         a jitted psum under `closeranks run --jax`, beside Gloo (BENCH_ARGS=--help)

.PHONY: bench-jax

bench-jax: $(NEWEST)/.closeranks
	$(NEWEST)/bin/python bench/jax_psum.py $(BENCH_ARGS)
