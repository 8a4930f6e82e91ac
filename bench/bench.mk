#   make bench             the next three, with their defaults
#   make bench-native      C++ beside Open MPI, MPICH and a bare loop (BENCH_ARGS=--help)
#   make bench-torch       torch.distributed beside Gloo (BENCH_ARGS='--max-size 1M')
#   make bench-resources   CPU used in a wait, and staging memory (BENCH_ARGS='-n 4')
#   make bench-codecs      8-bit encoding beside torch and ml_dtypes (BENCH_ARGS=--help)
#   make bench-tcp         loopback TCP beside Open MPI's (BENCH_ARGS=--help), then beside Gloo
#   make bench-recovery    recovery beside Open MPI's ULFM, and what elastic costs (BENCH_ARGS=--help)
#   make bench-experts     dispatch + combine beside torch code and Open MPI (BENCH_ARGS=--help)
#   make bench-shaped      two hosts on a 1 Gbit/s link, beside plain TCP; needs root
#   make bench-wire        wire= beside float32 and bfloat16, shaped and not; needs root
#   make bench-scale       start-up, sockets and memory from 2 to 128 ranks; needs root

BENCH_BUILD := build/bench
BENCH_LOOP := bench/loop.cpp bench/options.cpp bench/trial.cpp

.PHONY: bench bench-native bench-torch bench-resources bench-tcp bench-shaped bench-scale \
	bench-recovery bench-codecs bench-wire bench-experts bench-programs

# The three take different flags.
bench: override BENCH_ARGS :=
bench: bench-native bench-torch bench-resources

bench-programs: $(TOOLS)/.cmake
	cmake -S . -B $(BENCH_BUILD) -G Ninja --log-level=WARNING -DCLOSERANKS_BENCH=ON $(FLAGS_plain)
	cmake --build $(BENCH_BUILD)

bench-native: $(NEWEST)/.closeranks bench-programs
	@$(MAKE) --silent --keep-going $(BENCH_BUILD)/bench/bench_openmpi \
		$(BENCH_BUILD)/bench/bench_mpich || echo "==> Going on without an MPI that failed above"
	$(NEWEST)/bin/python bench/compare.py $(BENCH_ARGS)

bench-torch: $(NEWEST)/.closeranks
	$(NEWEST)/bin/closeranks bench --compare gloo --dtype float32 bfloat16 $(BENCH_ARGS)

bench-resources: $(NEWEST)/.closeranks
	$(NEWEST)/bin/python bench/resources.py $(BENCH_ARGS)

bench-codecs: $(NEWEST)/.closeranks
	$(NEWEST)/bin/python bench/codecs.py $(BENCH_ARGS)

bench-tcp: $(NEWEST)/.closeranks bench-programs $(BENCH_BUILD)/bench/bench_openmpi
	$(NEWEST)/bin/python bench/compare.py --tcp $(BENCH_ARGS)
	CLOSERANKS_TRANSPORT=tcp $(NEWEST)/bin/closeranks bench --compare gloo \
		--collective all_reduce --dtype float32

bench-recovery: $(NEWEST)/.closeranks bench-programs $(BENCH_BUILD)/bench/bench_recovery_ulfm
	$(NEWEST)/bin/python bench/recovery.py $(BENCH_ARGS)

bench-experts: $(NEWEST)/.closeranks build/venv/openmpi/.ready
	$(NEWEST)/bin/python bench/experts.py $(BENCH_ARGS)

bench-shaped bench-wire bench-scale: bench-%: $(NEWEST)/.closeranks
	@scripts/require iproute2
	PYTHONPATH=tests/python $(NEWEST)/bin/python bench/$*.py $(BENCH_ARGS)

build/venv/openmpi/.ready: requirements/openmpi.txt | $(UV)
	$(call install,openmpi,Open MPI (7 MB))

build/venv/mpich/.ready: requirements/mpich.txt | $(UV)
	$(call install,mpich,MPICH (15 MB))

$(BENCH_BUILD)/bench/bench_openmpi $(BENCH_BUILD)/bench/bench_mpich: $(BENCH_BUILD)/bench/bench_%: \
		build/venv/%/.ready bench/mpi.cpp $(BENCH_LOOP) $(wildcard bench/*.hpp)
	@echo "==> Building $@"
	@mkdir -p $(@D)
	build/venv/$*/bin/mpicxx -std=c++20 -O3 -DNDEBUG $(filter %.cpp,$^) -o $@ \
		-Wl,-rpath,"$(CURDIR)/build/venv/$*/lib"

$(BENCH_BUILD)/bench/bench_recovery_ulfm: build/venv/openmpi/.ready bench/recovery_ulfm.cpp \
		bench/recovery_loop.cpp bench/trial.cpp $(wildcard bench/*.hpp)
	@echo "==> Building $@"
	@mkdir -p $(@D)
	build/venv/openmpi/bin/mpicxx -std=c++20 -O3 -DNDEBUG $(filter %.cpp,$^) -o $@ \
		-Wl,-rpath,"$(CURDIR)/build/venv/openmpi/lib"
