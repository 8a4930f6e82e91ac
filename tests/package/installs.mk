#   make test-install   installs the wheels, the sdist and the last commit by its git URL, each in a
#                       new environment, and runs them; test-install-wheel, -sdist or -git does one
#   make test-abi       runs the C programs of the first release on today's shared library

.PHONY: test-install test-install-wheel test-abi

test-abi: build/wheel/.built
	cmake --build build/python --target closeranks_shared
	tests/package/check-abi.sh build/python

test-install: test-install-wheel test-install-sdist test-install-git

# One wheel of each kind. That on the stable ABI runs on a later Python than it was built for.
test-install-wheel: wheel build/conda/python-3.11/.ready build/conda/python-3.14/.ready
	@scripts/require g++ pkg-config
	set -e; for python in $(abspath $(patsubst %/.ready,%/bin/python,$(filter %/.ready,$^))); do \
		tests/package/check-install.sh $(abspath $(UV)) wheel $$python; \
	done

test-install-%: $(UV) FORCE
	@scripts/require g++ git python3-dev pkg-config
	tests/package/check-install.sh $(abspath $(UV)) $* $(PYTHON)
