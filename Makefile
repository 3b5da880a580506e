PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NATIVE := $(wildcard kernels/cpu/csrc/*) kernels/gpu/csrc/adam.cuh

.PHONY: demo test test-slow notebooks docs lint sanitize

demo: $(VENV)/installed
	$(BIN)/python -m puremoe train

test: $(VENV)/installed
	$(PYTEST) -m 'not slow or gpu'

test-slow: $(VENV)/installed
	$(PYTEST) -m 'slow and not gpu'

# Two at a time with a thread each: the models are too small to keep two threads busy.
# The last is the longest, so it starts first.
notebooks: $(VENV)/installed
	$(BIN)/python -m pip install --quiet ipykernel nbclient dp-accounting
	ls -r notebooks/*.ipynb | OMP_NUM_THREADS=1 xargs -n 1 -P 2 $(BIN)/jupyter-execute --timeout 600

docs: $(VENV)/installed
	$(BIN)/python -m docs.generate

lint: $(VENV)/installed
	$(BIN)/python -m pip install --quiet ruff mypy import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# racecheck also reports torch's own reductions, which the test's loss uses.
sanitize: $(VENV)/installed
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 PUREMOE_BACKEND=cuda compute-sanitizer --tool $$tool \
		--kernel-name-exclude kns=reduce_kernel --error-exitcode 1 \
		$(BIN)/python -m tests.kernels.sanitize || exit; \
	done

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
