# Each target makes its own virtual environment in .venv. TORCH picks a build, such as TORCH=torch==2.13.0.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin

.PHONY: train evaluate test lint gpu

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

evaluate: .venv/installed
	$(BIN)/python evaluate.py $(ARGS)

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The GPU tests and benchmarks. The results are added to reports/gpu.md.
gpu: .venv/installed-peers
	$(BIN)/python benchmarks/gpu.py $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)' -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-peers: .venv/installed-dev
	$(BIN)/pip install -q '$(TORCH)' -e '.[peers]'
	touch $@
