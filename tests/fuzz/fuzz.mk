#   make fuzz         runs each libFuzzer target for FUZZ_SECONDS; findings and corpora stay in build/
#   make fuzz-build   only builds them (FUZZ_LEVEL=O0 is the quickest)

FUZZ_SECONDS ?= 600
FUZZ_LEVEL ?= O1
FUZZ_BUILD := build/fuzz-$(FUZZ_LEVEL)

.PHONY: fuzz fuzz-build

fuzz: fuzz-store fuzz-link fuzz-membership

fuzz-build: $(TOOLS)/.cmake
	@scripts/require clang libclang-rt-dev libucx-dev
	cmake -S tests/fuzz -B $(FUZZ_BUILD) -G Ninja --log-level=WARNING \
		-DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-$(FUZZ_LEVEL)
	cmake --build $(FUZZ_BUILD)

# Their scripts are short, but not as short as libFuzzer's first inputs.
fuzz-link fuzz-membership: FUZZ_ARGS := -len_control=0 -max_len=256

fuzz-%: fuzz-build
	@mkdir -p $(FUZZ_BUILD)/$*_corpus
	$(FIXED_ADDRESSES) $(FUZZ_BUILD)/$*_fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=20 \
		-print_final_stats=1 -artifact_prefix=$(FUZZ_BUILD)/$*- $(FUZZ_ARGS) $(FUZZ_BUILD)/$*_corpus
