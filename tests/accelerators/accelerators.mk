#   make test-gpu   device calls over real NCCL, on one GPU and the torch that PYTHON has. The first
#                   run needs a network; later ones, and a copy of this folder, do not.
#                   Remove build/gpu after changing the sources.
#                   GPU_PLATFORM=cpu rehearses it with Gloo
#   make test-xla   real torch_xla on its CPU device; needs root

GPU_PLATFORM ?= cuda
GPU_PACKAGES := build/gpu

.PHONY: test-gpu test-xla

# It has no prerequisites, so that a copy whose files have new times builds nothing.
$(GPU_PACKAGES)/.ready:
	$(MAKE) build/wheel/.built
	$(UV) pip install --python $(PYTHON) --target $(@D) -r requirements/pytest.txt build/wheel/*.whl
	@touch $@

test-gpu: $(GPU_PACKAGES)/.ready
	@test $(GPU_PLATFORM) = cpu || $(PYTHON) -c 'import torch; torch.zeros(1, device="cuda")'
	PYTHONPATH=$(GPU_PACKAGES) $(PYTHON) -m pytest -o pythonpath="$(GPU_PACKAGES) tests/python/support scripts" \
		tests/python/torch_adapter/test_torch_engines.py -k $(GPU_PLATFORM) $(PYTEST_ARGS)

build/venv/xla/.ready: requirements/xla.txt requirements/oldest.txt requirements/pytest.txt | $(UV)
	$(call install,xla,torch_xla and its torch (3 GB))

# torch_xla links libpython, which not every Python has where the loader looks.
test-xla: build/venv/xla/.closeranks
	LD_LIBRARY_PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
		CI=1 build/venv/xla/bin/pytest tests/accelerators $(PYTEST_ARGS)
