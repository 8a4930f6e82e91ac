#   make test-install   installs the wheel, the sdist and the last commit by its git URL, each in a
#                       new environment, and runs them; test-install-wheel, -sdist or -git does one

.PHONY: test-install

test-install: test-install-wheel test-install-sdist test-install-git

test-install-%: $(UV) FORCE
	@scripts/require g++ git python3-dev
	tests/package/check-install.sh $(abspath $(UV)) $*
