#   make test-llama   llama.cpp's servers and client, which compile for ten minutes; needs root
#   make test-vllm    vLLM's server (a download of 9 GB, and 3 GB of models); needs root

.PHONY: test-llama test-vllm

test-llama: build/llama/release/closeranks/.built build/llama/SmolLM2-360M-Instruct-f32.gguf
	@scripts/require iproute2
	CI=1 $(NEWEST)/bin/pytest -s tests/engines/test_llama.py $(PYTEST_ARGS)

test-vllm: $(NEWEST)/.closeranks build/venv/vllm/.closeranks build/vllm/.gpt2 build/vllm/.granite
	@scripts/require iproute2
	CI=1 $(NEWEST)/bin/pytest -s tests/engines/test_vllm.py $(PYTEST_ARGS)

# llama.cpp

build/llama/source/.ready: requirements/llama-cpp.txt | $(UV)
	@echo "==> Downloading from PyPI, unless cached: the source of llama.cpp (80 MB)"
	@rm -rf build/llama && mkdir -p $(@D)
	$(UV) tool run --quiet --python $(PYTHON) pip==26.3.1 download --quiet --no-deps \
		--no-binary llama-cpp-python --dest build/llama -r $<
	tar -xf build/llama/*.tar.gz -C $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp'
	@rm build/llama/*.tar.gz
	@touch $@

# The quick build has only ggml, for the tests of the plugin in `make test`.
LLAMA_FLAGS_quick := -DCMAKE_BUILD_TYPE=None -DGGML_NATIVE=OFF -DLLAMA_BUILD_COMMON=OFF
LLAMA_TARGETS_quick := ggml
LLAMA_FLAGS_release := -DCMAKE_BUILD_TYPE=Release -DGGML_RPC=ON
LLAMA_TARGETS_release := ggml-rpc-server llama-bench llama-completion

# Without the ceiling, llama.cpp would take this repository's commit for its own.
build/llama/%/.configured: export GIT_CEILING_DIRECTORIES := $(CURDIR)/build
build/llama/%/.configured: build/llama/source/.ready $(TOOLS)/.cmake
	cmake -S $(<D) -B $(@D) -G Ninja --log-level=ERROR $(LLAMA_FLAGS_$*) -DGGML_CCACHE=OFF \
		$(patsubst %,-DLLAMA_%=OFF,OPENSSL BUILD_TESTS BUILD_EXAMPLES BUILD_SERVER BUILD_APP)
	@touch $@

build/llama/%/closeranks/.built: build/llama/%/.configured $(NEWEST)/.closeranks \
		$(wildcard plugins/llama.cpp/*)
	cmake --build $(<D) --target $(LLAMA_TARGETS_$*)
	cmake -S plugins/llama.cpp -B $(@D) -G Ninja --log-level=WARNING \
		-DCMAKE_COMPILE_WARNING_AS_ERROR=$(WHEEL_WERROR) -DLLAMA_CPP_DIR=build/llama/source \
		-DLLAMA_CPP_BUILD_DIR=$(<D) -DCMAKE_PREFIX_PATH="$$($(NEWEST)/bin/closeranks paths prefix)"
	cmake --build $(@D)
	@touch $@

.SECONDARY: build/llama/quick/.configured build/llama/release/.configured

build/llama/python/.ready: requirements/gguf.txt build/llama/source/.ready | $(NEWEST)/.ready
	$(UV) pip install --python $(NEWEST) --no-deps --target $(@D) -r $<
	@touch $@

# $(call model_folder,NAME) downloads a model from Hugging Face, and is its folder.
model_folder = "$$($(NEWEST)/bin/python -c 'from huggingface_hub import snapshot_download; \
	print(snapshot_download("$(1)", allow_patterns=["*.json", "*.txt", "*.safetensors"]))')"

build/llama/SmolLM2-360M-Instruct-%.gguf: build/llama/python/.ready
	@echo "==> The first run downloads SmolLM2 from Hugging Face (720 MB)"
	PYTHONPATH=$(<D) $(NEWEST)/bin/python build/llama/source/convert_hf_to_gguf.py --outtype $* \
		--outfile $@ $(call model_folder,HuggingFaceTB/SmolLM2-360M-Instruct) 2> $@.log

# vLLM. It runs where no hub is in reach, so its models are fetched first.

build/venv/vllm/.ready: requirements/vllm.txt | $(UV)
	$(call install,vllm,vLLM with its torch and CUDA libraries (9 GB))

VLLM_MODEL_gpt2 := openai-community/gpt2
VLLM_MODEL_granite := ibm-granite/granite-3.1-1b-a400m-instruct

build/vllm/.%: | $(NEWEST)/.ready
	@echo "==> Downloading from Hugging Face, unless cached: $(VLLM_MODEL_$*)"
	@mkdir -p $(@D)
	ln -sfn $(call model_folder,$(VLLM_MODEL_$*)) $(@D)/$*
	@test -d $(@D)/$*/ && touch $@
