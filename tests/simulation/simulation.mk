#   make simulate   runs the membership protocol and links through SIMULATE_SEEDS seeded histories of faults,
#                   a few more with 256 ranks, and then checks that it catches planted bugs

SIMULATE_SEEDS ?= 1000000
SIMULATE_LARGE_SEEDS ?= 20
SIMULATE_BUILD := build/simulation
SIMULATE_CXX := $(CXX) -std=c++20 -O2 -Iinclude

# Each of these is compiled as one unit, as the library's layers are.
SIMULATE_UNIT_world := $(wildcard tests/simulation/*.cpp) src/transport/doorbell.cpp \
	$(patsubst %,src/base/%.cpp,array copy descriptor_limit dtype handles memory_reserve \
		pool_allocator region spin_wait system)
SIMULATE_UNIT_links := $(patsubst %,src/transport/net/%.cpp,connector flow frame_reader frame_writer link)
SIMULATE_UNIT_membership := $(wildcard src/membership/*.cpp)
SIMULATE_OBJECTS := $(patsubst %,$(SIMULATE_BUILD)/%.o,world links membership)

.PHONY: simulate simulate-seeds simulate-bugs

simulate: simulate-seeds simulate-bugs

simulate-seeds: $(SIMULATE_BUILD)/closeranks_simulation
	$< --seeds $(SIMULATE_SEEDS) --reach-all
	$< --seeds $(SIMULATE_LARGE_SEEDS) --ranks 256

simulate-bugs: $(SIMULATE_OBJECTS)
	tests/simulation/plant-bugs $(SIMULATE_BUILD) $(SIMULATE_CXX)

$(SIMULATE_BUILD)/%.o: tests/simulation/simulation.mk
	@echo "==> Compiling $* for the simulation"
	@mkdir -p $(@D)
	@printf '#include "%s"\n' $(SIMULATE_UNIT_$*) > $(@:.o=.cpp)
	@$(SIMULATE_CXX) -Isrc -I. -MMD -MP -c $(@:.o=.cpp) -o $@

$(SIMULATE_BUILD)/closeranks_simulation: $(SIMULATE_OBJECTS)
	$(SIMULATE_CXX) $^ -o $@

# Or make would try to build these from the rule for objects.
$(SIMULATE_BUILD)/%.d: ;
-include $(wildcard $(SIMULATE_BUILD)/*.d)
