#   make test-aarch64   cross-compiles the kernels' tests and runs them under qemu (GTEST_FILTER=...)

.PHONY: test-aarch64

test-aarch64: $(TOOLS)/.cmake
	@scripts/require g++-aarch64-linux-gnu qemu-user googletest
	cmake -S tests/aarch64 -B build/aarch64 -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/aarch64
	qemu-aarch64 build/aarch64/closeranks_numerics_tests
