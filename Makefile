PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-gpu test-wheel lint bench clean

demo: .venv/ready
	$(BIN)/kbundle ship recipes/llm

test: .venv/ready
	$(BIN)/pytest -n auto

test-gpu: .venv/ready
	$(BIN)/pytest -m gpu

# Installs the wheel outside the checkout, and ships the project that `init` writes.
test-wheel:
	PYTHON=$(PYTHON) .ci/quickstart cu13

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ONLY)

clean:
	rm -rf .venv* recipes/*/kbundle-out recipes/*/*.kbundle

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -e '.[cu13,dev]'
	touch $@
