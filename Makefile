PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
FLOORS_VENV ?= .venv-floors
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo test test-floors lint gpu tables

demo: $(VENV)/.runtime
	$(BIN)/hf-mixradix demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# On a machine with a GPU, whose own Python has a CUDA build of torch and this project's dev extra.
gpu:
	HF_MIXRADIX_GPU_KERNELS=0 $(PYTHON) -m pytest -q tests/test_gpu.py
	HF_MIXRADIX_GPU_KERNELS=1 $(PYTHON) -m pytest -q tests/test_gpu.py
	HF_MIXRADIX_GPU_KERNELS=1 $(PYTHON) -m benchmarks.gpu

# Rewrites the tables of figures in README.md and docs/ from benchmarks/results/. It needs nothing installed.
tables:
	$(PYTHON) -m benchmarks.tables

# The same tests on the oldest versions that pyproject.toml allows.
test-floors:
	$(MAKE) test VENV=$(FLOORS_VENV) CONSTRAINTS=constraints-floors.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(PIP) --editable ".[dev]"
	touch $@
