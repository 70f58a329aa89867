PYTHON ?= python3
BIN := .venv/bin
EXTRAS := .venv-extras/bin
NEWEST_PYTHON ?= 3.15
TORCH ?= 2.16.0
SGLANG ?= 0.5.23
VLLM ?= 0.36.0
LIBCUDA ?= .venv-libcuda/cuda-compat
GPU_RESULTS ?= gpu-results
INSTALL := -m pip install --quiet --disable-pip-version-check
UV_INSTALL = $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(@D)
CONDA := micromamba create --quiet --yes --channel conda-forge

.PHONY: demo test test-heavy test-extras test-torch test-dsl test-nvcc test-servers test-vllm test-sglang test-gpu test-gpu-quick test-gpu-rest rehearse-gpu test-libcuda test-newest test-wheel lint bench bench-torch bench-dsl bench-nvcc bench-servers gallery clean

# Its workload writes no file, so it may also run on a machine that cannot isolate a dry run.
demo: .venv/ready
	$(BIN)/kbundle ship recipes/llm --writes /

test: .venv/ready
	$(BIN)/python -m compileall -q kbundle
	$(BIN)/pytest -n auto -m 'not heavy'

test-heavy: .venv/ready
	$(BIN)/pytest -n auto -m heavy

# All that needs no CUDA build of torch. It runs on the CPU build.
test-extras: .venv-extras/ready
	$(EXTRAS)/pytest -n auto -m 'not cuda_build' tests/extras --ignore tests/extras/nvcc \
		--ignore tests/extras/servers

# The dry run over the stand-in libraries, on the CUDA build of one release of torch.
# ONLY may name some of the tests.
test-torch: .venv-torch-$(TORCH)/ready
	.venv-torch-$(TORCH)/bin/pytest -n auto -m cuda_build \
		$(or $(ONLY),tests/extras/cuda_build tests/extras/capture)

# CuTe DSL, quack, FlashAttention 4 and TileLang, which needs nvcc.
test-dsl: .venv-dsl/ready
	.venv-dsl/bin/pytest -n auto tests/extras/dsl

# What FlashInfer, DeepGEMM, SGLang, tvm-ffi and torch's extensions build with nvcc, and the
# releases of CuTe DSL and TileLang that the servers pin.
test-nvcc: .venv-sglang/ready
	.venv-sglang/bin/pytest -n auto --dist loadfile \
		$(or $(ONLY),tests/extras/nvcc tests/extras/dsl/test_server_kernels.py)

# Each server with each kind of model. ONLY may choose among those, as in ONLY=dense-h100.
test-servers: test-vllm test-sglang

test-vllm test-sglang: test-%: .venv-%/ready
	.venv-$*/bin/pytest tests/extras/servers -k '$(ONLY)'

test-newest: .venv-newest/ready
	.venv-newest/bin/python -m compileall -q kbundle
	.venv-newest/bin/pytest -n auto -m 'not heavy'

# These three install nothing: they run in PYTHON's environment, and fail without a GPU.
# test-gpu runs the other two, the second even if the first fails.
test-gpu:
	$(PYTHON) -m tests.gpu $(GPU_RESULTS)

# ONLY may name some of its programs, as in ONLY='compiled extension'.
test-gpu-quick:
	$(PYTHON) -m tests.gpu.quick $(GPU_RESULTS)/quick.json $(ONLY)

test-gpu-rest:
	$(PYTHON) -m tests.gpu.rest $(GPU_RESULTS)

# The checks of test-gpu-quick with no GPU, over a double that computes. Run it after changing them.
rehearse-gpu: .venv-torch-$(TORCH)/ready
	.venv-torch-$(TORCH)/bin/python -m tests.gpu.rehearsal $(GPU_RESULTS)/rehearsal.json $(ONLY)

# NVIDIA's own driver library, with no device. LIBCUDA may name any folder that has one.
test-libcuda: .venv/ready $(LIBCUDA)/libcuda.so.1
	KBUNDLE_TEST_LIBCUDA=$(abspath $(LIBCUDA)) $(BIN)/pytest tests/runtime/test_libcuda.py

# Installs the wheel outside the checkout, and ships the quickstart on each NVRTC.
test-wheel:
	PYTHON=$(PYTHON) .ci/quickstart cu13
	PYTHON=$(PYTHON) .ci/quickstart cu13 'cuda-toolkit==13.0.*' 'cuda-bindings==13.0.*'
	PYTHON=$(PYTHON) .ci/quickstart cu12

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-extras/ready
	$(EXTRAS)/python -m compileall -q kbundle benchmarks
	$(EXTRAS)/python -m benchmarks $(ONLY)

bench-torch: .venv-torch-$(TORCH)/ready
	.venv-torch-$(TORCH)/bin/python -m benchmarks $(or $(ONLY),capture every_config compiled dry_run)

bench-dsl: .venv-dsl/ready
	.venv-dsl/bin/python -m benchmarks dsl

bench-servers: .venv-vllm/ready .venv-sglang/ready
	.venv-vllm/bin/python -m benchmarks servers
	.venv-sglang/bin/python -m benchmarks servers

bench-nvcc: .venv-sglang/ready
	.venv-sglang/bin/python -m benchmarks builds

# Ships and serves programs on real packages. ONLY may name some of them.
gallery: .venv-gallery/ready
	.venv-gallery/bin/python -m gallery $(ONLY)

clean:
	rm -rf .venv* recipes/*/kbundle-out recipes/*/*.kbundle

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -e '.[cu13,dev]'
	touch $@

.venv-extras/ready: pyproject.toml
	$(PYTHON) -m venv .venv-extras
	$(EXTRAS)/python $(INSTALL) -e '.[cu13,dev,triton,cutile,dask]' cuda-core torch==2.13.0 \
		transformers liger-kernel fla-core
	$(EXTRAS)/python $(INSTALL) --no-deps nvidia-cublas nvidia-curand
	touch $@

# By uv, which shares the gigabytes that these have in common.
.venv-torch-%/ready: .venv/ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV_INSTALL) -e '.[dev]' torch==$* transformers liger-kernel fla-core
	touch $@

.venv-dsl/ready: .venv/ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV_INSTALL) -e '.[dev,cute,tilelang]' \
		torch==$(TORCH) 'nvidia-cutlass-dsl[cu13]' quack-kernels==0.6.5 flash-attn-4==4.0.0b43
	touch $@

.venv-sglang/ready: .venv/ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV_INSTALL) --prerelease=allow -e '.[dev]' sglang==$(SGLANG)
	touch $@

.venv-vllm/ready: .venv/ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV_INSTALL) --prerelease=allow -e '.[dev]' vllm==$(VLLM)
	touch $@

.venv-gallery/ready: .venv/ready gallery/requirements.txt
	$(PYTHON) -m venv --without-pip $(@D)
	$(UV_INSTALL) -e '.[triton]' -r gallery/requirements.txt
	touch $@

.venv-newest/ready: pyproject.toml
	$(CONDA) --prefix $(CURDIR)/.venv-newest python=$(NEWEST_PYTHON) pip
	.venv-newest/bin/python $(INSTALL) -e '.[cu13,dev]'
	touch $@

.venv-libcuda/cuda-compat/libcuda.so.1:
	$(CONDA) --prefix $(CURDIR)/.venv-libcuda cuda-compat
