PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slurm lint bench

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,bench,deepspeed,mpi]'
	touch $@

demo: install
	$(BIN)/dist-ad demo pet

test: install
	$(BIN)/pytest

# Needs root on Debian: it installs SLURM, and starts two nodes on loopback.
test-slurm: install
	cluster=$$(tools/slurm-local up) && eval "$$cluster" && trap 'tools/slurm-local down' EXIT && $(BIN)/pytest -m slurm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/dist-ad bench
