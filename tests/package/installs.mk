#   make test-install   installs the wheel, the sdist and the last commit by its git URL, each in a
#                       new environment, and runs them; test-install-wheel, -sdist or -git does one
#   make test-abi       runs the C programs of the first release on today's shared library

.PHONY: test-install test-abi

test-abi: build/wheel/.built
	cmake --build build/python --target closeranks_shared
	tests/package/check-abi.sh build/python

test-install: test-install-wheel test-install-sdist test-install-git

test-install-%: $(UV) FORCE
	@scripts/require g++ git python3-dev
	tests/package/check-install.sh $(abspath $(UV)) $*
