PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NATIVE := $(wildcard kernels/cpu/csrc/*) kernels/gpu/csrc/adam.cuh

.PHONY: demo test test-slow lint sanitize

demo: $(VENV)/installed
	$(BIN)/python -m puremoe train

test: $(VENV)/installed
	$(PYTEST) -m 'not slow or gpu'

test-slow: $(VENV)/installed
	$(PYTEST) -m 'slow and not gpu'

lint: $(VENV)/installed
	$(BIN)/python -m pip install --quiet ruff mypy import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(VENV)/installed
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 PUREMOE_BACKEND=cuda compute-sanitizer --tool $$tool \
		--error-exitcode 1 $(BIN)/python -m tests.kernels.sanitize || exit; \
	done

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@
