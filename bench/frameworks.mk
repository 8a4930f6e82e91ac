#   make bench-overhead   what Python and torch add to a small call
#   make bench-decode     the share of GPT-2's decode step spent communicating; downloads the model
#   make bench-training   DDP and FSDP2 steps beside Gloo
#
# Each takes BENCH_ARGS=--help.

.PHONY: bench-overhead bench-decode bench-training

bench-overhead: bench-programs

bench-overhead bench-decode bench-training: bench-%: $(NEWEST)/.closeranks
	$(NEWEST)/bin/python bench/$*.py $(BENCH_ARGS)
