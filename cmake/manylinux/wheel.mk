#   make wheel   puts manylinux wheels for x86-64 in dist/; needs micromamba (WHEEL_PYTHONS=3.12)

# The wheel for 3.12 is on the stable ABI, and serves all later versions.
WHEEL_PYTHONS ?= 3.10 3.11 3.12
AUDITORS := build/venv/wheel

.PHONY: wheel

wheel: $(WHEEL_PYTHONS:%=build/manylinux/%/.repaired)
	@mkdir -p dist
	cp $(^:.repaired=repaired/*.whl) dist

build/conda/wheel/.ready: requirements/conda-wheel.txt
	$(call conda_install,--file $<,GCC and RHEL 8's headers (200 MB))
	@# These specs would put this folder in every library's RPATH.
	rm $(@D)/lib/gcc/*/*/specs

build/conda/rhel8/.ready: requirements/conda-rhel8.txt
	$(call conda_install,--no-deps --file $<,RHEL 8's C++ library (4 MB))

build/conda/python-%/.ready:
	$(call conda_install,python=$*,Python $* (50 MB))

.PRECIOUS: build/conda/python-%/.ready

$(AUDITORS)/.ready: requirements/wheel.txt | $(UV)
	$(call install,wheel,auditwheel and abi3audit (5 MB))

# UCX's headers without the rest of /usr/include, which belongs to this host's glibc.
build/manylinux/ucx/.ready:
	@scripts/require libucx-dev
	@mkdir -p $(@D)
	ln -sf $(addprefix /usr/include/,ucp ucs uct) $(@D)
	@touch $@

build/manylinux/%/.repaired: $(PACKAGE_SOURCES) build/package-sources build/conda/python-%/.ready \
		build/conda/wheel/.ready build/conda/rhel8/.ready build/manylinux/ucx/.ready \
		$(AUDITORS)/.ready $(TOOLS)/.cmake
	@rm -rf $(@D)
	$(UV) build --wheel --python build/conda/python-$*/bin/python --out-dir $(@D) \
		-C build-dir=build/manylinux/objects -C cmake.toolchain-file="$(CURDIR)/cmake/manylinux/toolchain.cmake"
	PATH="$(CURDIR)/$(AUDITORS)/bin:$$PATH" auditwheel repair --only-plat \
		--plat manylinux_2_28_x86_64 --wheel-dir $(@D)/repaired $(@D)/*.whl
	$(if $(filter 3.10 3.11,$*),,$(AUDITORS)/bin/abi3audit --strict --assume-minimum-abi3 3.12 \
		$(addprefix build/manylinux/objects/python/native/,_native.abi3.so xla/mpi/libcloseranks_mpi.so))
	@touch $@
