PYTHON ?= python3
BIN := .venv/bin
EXTRAS := .venv-extras/bin
NEWEST_PYTHON ?= 3.15
LIBCUDA ?= .venv-libcuda/cuda-compat
INSTALL := -m pip install --quiet --disable-pip-version-check
CONDA := micromamba create --quiet --yes --channel conda-forge

.PHONY: demo test test-heavy test-extras test-gpu test-libcuda test-newest test-wheel lint bench clean

demo: .venv/ready
	$(BIN)/kbundle ship recipes/llm

test: .venv/ready
	$(BIN)/python -m compileall -q kbundle
	$(BIN)/pytest -n auto -m 'not heavy'

test-heavy: .venv/ready
	$(BIN)/pytest -n auto -m heavy

test-extras: .venv-extras/ready
	$(EXTRAS)/pytest -n auto tests/extras

test-newest: .venv-newest/ready
	.venv-newest/bin/python -m compileall -q kbundle
	.venv-newest/bin/pytest -n auto -m 'not heavy'

# Fails without a GPU, and before it installs the extras.
test-gpu: .venv/ready
	$(BIN)/pytest -m gpu
	$(MAKE) .venv-extras/ready
	$(EXTRAS)/pytest -m gpu tests/extras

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

.venv-newest/ready: pyproject.toml
	$(CONDA) --prefix $(CURDIR)/.venv-newest python=$(NEWEST_PYTHON) pip
	.venv-newest/bin/python $(INSTALL) -e '.[cu13,dev]'
	touch $@

.venv-libcuda/cuda-compat/libcuda.so.1:
	$(CONDA) --prefix $(CURDIR)/.venv-libcuda cuda-compat
