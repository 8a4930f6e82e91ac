#   make fuzz   runs each libFuzzer target for FUZZ_SECONDS; findings and corpora stay in build/fuzz

FUZZ_SECONDS ?= 600
FUZZ_BUILD := build/fuzz
FUZZ_CXX := clang++ -std=c++20 -O1 -gline-tables-only -fno-omit-frame-pointer -Iinclude -Isrc

# Each of these is compiled as one unit, as the library's layers are.
FUZZ_UNIT_base := $(wildcard src/base/*.cpp src/base/*/*.cpp)
FUZZ_UNIT_kernels := src/numerics/kernels.cpp
FUZZ_UNIT_codecs := src/numerics/codec_kernels.cpp src/numerics/weighted_sum.cpp
FUZZ_UNIT_numerics := $(patsubst %,src/numerics/%.cpp,reduce stages subtrees wire_codec)
FUZZ_UNIT_transport := $(patsubst %,src/transport/%.cpp,doorbell ucx/wire_up \
	$(addprefix shm/,control_block rings slots) \
	$(addprefix net/,channel flow frame_reader frame_writer handshake link))
FUZZ_UNIT_membership := $(wildcard src/membership/*.cpp)
FUZZ_UNIT_collectives := $(wildcard src/collectives/*.cpp src/collectives/*/*.cpp)
FUZZ_UNIT_runtime := $(patsubst %,src/%.cpp,lifecycle/peer_info lifecycle/join_grant \
	$(addprefix control/,error_state fault_message fault_propagator group) \
	$(addprefix runtime/,two_phase_commit collective_watchdog collective_queue progress_queue)) \
	$(wildcard src/runtime/p2p/*.cpp src/runtime/recording/*.cpp)
FUZZ_UNIT_membership_fuzzer := tests/fuzz/membership_fuzzer.cpp
FUZZ_UNIT_link := $(wildcard tests/fuzz/link_*.cpp)
FUZZ_UNIT_store := tests/fuzz/store_fuzzer.cpp \
	$(patsubst %,src/rendezvous/store/%.cpp,store_session entries)

FUZZ_FLAGS := -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
# GCC defines this by itself.
FUZZ_FLAGS += -D__SANITIZE_ADDRESS__
# Clang 14 cannot compile coroutines with this check.
FUZZ_FLAGS += -fno-sanitize=function
# The kernels parse nothing, so only their bounds matter. The rest would take minutes to compile.
$(FUZZ_BUILD)/kernels.o $(FUZZ_BUILD)/codecs.o: FUZZ_FLAGS := -fsanitize=address -O0 \
	-DCLOSERANKS_KERNELS=portable -DCLOSERANKS_KERNELS_PORTABLE -DCLOSERANKS_VECTOR_BYTES=16

.PHONY: fuzz fuzz-tools

fuzz: fuzz-store fuzz-link fuzz-membership

fuzz-tools:
	@scripts/require clang libclang-rt-dev

# Their scripts are short, but not as short as libFuzzer's first inputs.
fuzz-link fuzz-membership: FUZZ_ARGS := -len_control=0 -max_len=256

fuzz-%: $(FUZZ_BUILD)/%_fuzzer FORCE
	@mkdir -p $(FUZZ_BUILD)/$*_corpus
	$(FIXED_ADDRESSES) $< -max_total_time=$(FUZZ_SECONDS) -timeout=20 -print_final_stats=1 \
		-artifact_prefix=$(FUZZ_BUILD)/$*- $(FUZZ_ARGS) $(FUZZ_BUILD)/$*_corpus

$(FUZZ_BUILD)/%.o: tests/fuzz/fuzz.mk | fuzz-tools
	@echo "==> Compiling $* for fuzzing"
	@mkdir -p $(@D)
	@printf '#include "%s"\n' $(FUZZ_UNIT_$*) > $(@:.o=.cpp)
	@$(FUZZ_CXX) $(FUZZ_FLAGS) -I. -MMD -MP -c $(@:.o=.cpp) -o $@

$(FUZZ_BUILD)/store_fuzzer: $(patsubst %,$(FUZZ_BUILD)/%.o,store base)
$(FUZZ_BUILD)/link_fuzzer: $(patsubst %,$(FUZZ_BUILD)/%.o, \
	link base kernels codecs numerics transport collectives runtime)
$(FUZZ_BUILD)/membership_fuzzer: $(patsubst %,$(FUZZ_BUILD)/%.o,membership_fuzzer membership base)
$(FUZZ_BUILD)/store_fuzzer $(FUZZ_BUILD)/link_fuzzer $(FUZZ_BUILD)/membership_fuzzer:
	$(FUZZ_CXX) -fsanitize=fuzzer,address,undefined $^ -o $@

# Or make would try to build these from the rule for objects.
$(FUZZ_BUILD)/%.d: ;
-include $(wildcard $(FUZZ_BUILD)/*.d)
