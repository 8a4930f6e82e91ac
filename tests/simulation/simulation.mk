#   make simulate   runs the membership protocol through SIMULATE_SEEDS seeded histories of faults,
#                   a few more with 256 ranks, and then checks that it catches planted bugs

SIMULATE_SEEDS ?= 1000000
SIMULATE_LARGE_SEEDS ?= 200
SIMULATE_BUILD := build/simulation
SIMULATE_CXX := $(CXX) -std=c++20 -O2 -Iinclude

# Each of these is compiled as one unit, as the library's layers are.
SIMULATE_UNIT_world := $(wildcard tests/simulation/*.cpp) src/base/copy.cpp src/base/pool_allocator.cpp
SIMULATE_UNIT_membership := $(wildcard src/membership/*.cpp)

.PHONY: simulate simulate-seeds simulate-bugs

simulate: simulate-seeds simulate-bugs

simulate-seeds: $(SIMULATE_BUILD)/closeranks_simulation
	$< --seeds $(SIMULATE_SEEDS) --reach-all
	$< --seeds $(SIMULATE_LARGE_SEEDS) --ranks 256

simulate-bugs: $(SIMULATE_BUILD)/world.o
	tests/simulation/plant-bugs $< $(SIMULATE_CXX)

$(SIMULATE_BUILD)/%.o: tests/simulation/simulation.mk
	@echo "==> Compiling $* for the simulation"
	@mkdir -p $(@D)
	@printf '#include "%s"\n' $(SIMULATE_UNIT_$*) > $(@:.o=.cpp)
	@$(SIMULATE_CXX) -Isrc -I. -MMD -MP -c $(@:.o=.cpp) -o $@

$(SIMULATE_BUILD)/closeranks_simulation: $(SIMULATE_BUILD)/world.o $(SIMULATE_BUILD)/membership.o
	$(SIMULATE_CXX) $^ -o $@

# Or make would try to build these from the rule for objects.
$(SIMULATE_BUILD)/%.d: ;
-include $(wildcard $(SIMULATE_BUILD)/*.d)
