PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint gpu

demo: $(VENV)/.runtime
	$(BIN)/hf-mixradix demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q

# On a machine with a GPU, whose own Python has a CUDA build of torch and this project's dev extra.
gpu:
	HF_MIXRADIX_GPU_KERNELS=0 $(PYTHON) -m pytest -q tests/test_gpu.py
	HF_MIXRADIX_GPU_KERNELS=1 $(PYTHON) -m pytest -q tests/test_gpu.py
	HF_MIXRADIX_GPU_KERNELS=1 $(PYTHON) -m benchmarks.gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(PIP) --editable ".[dev]"
	touch $@
