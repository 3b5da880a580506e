PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard kernels/cpu/csrc/*) kernels/gpu/csrc/adam.cuh

.PHONY: demo test lint

demo: $(VENV)/installed
	$(BIN)/python -m puremoe train

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8

lint: $(VENV)/installed
	$(BIN)/python -m pip install --quiet ruff mypy import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@
