PYTHON ?= python3
BIN := .venv/bin
EXTRAS := .venv-extras/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-extras test-gpu test-wheel lint bench clean

demo: .venv/ready
	$(BIN)/kbundle ship recipes/llm

test: .venv/ready
	$(BIN)/python -m compileall -q kbundle
	$(BIN)/pytest -n auto

test-extras: .venv-extras/ready
	$(EXTRAS)/pytest -n auto tests/extras

test-gpu: .venv/ready
	$(BIN)/pytest -m gpu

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
	touch $@
