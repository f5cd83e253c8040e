PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slurm test-install lint bench gpu-checks

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,bench,deepspeed,mpi]'
	touch $@

demo: install
	$(BIN)/dist-ad demo pet

# Two files at a time, on a core each: much of a test's time is start-up, which uses one.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile

# Needs root on Debian: it installs SLURM, and starts two nodes on loopback.
test-slurm: install
	cluster=$$(tools/slurm-local up) && eval "$$cluster" && trap 'tools/slurm-local down' EXIT && $(BIN)/pytest -m slurm

# What is committed, from a wheel and from git, each in a new environment; and the README's commands.
test-install: install
	$(BIN)/pytest -m install

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/dist-ad bench

# Everything that needs a GPU; with --ignore-errors, make goes on after a failure.
# BENCH_OPTIONS=--fast-transformers=DIR gives the peer its CUDA kernel.
gpu-checks: install
	$(BIN)/pytest tests/gpu tests/ops
	$(BIN)/dist-ad bench runtime.device=cuda --json runs/gpu-bench.json $(BENCH_OPTIONS)
	$(BIN)/dist-ad bench runtime.device=cuda --json runs/gpu-growth.json --growth
	$(BIN)/dist-ad bench runtime.device=cuda --json runs/gpu-whole.json --only tokenise --only vqgan3d_gan_step --only vqgan2d_gan_step
	$(BIN)/dist-ad demo pet runtime.device=cuda run_dir=runs/gpu-ddp
	$(BIN)/dist-ad demo pet runtime.device=cuda run_dir=runs/gpu-fused runtime.kernels=fused runtime.cuda_graphs=true
	$(BIN)/dist-ad demo pet runtime.device=cuda run_dir=runs/gpu-zero3 engine=zero3
	$(BIN)/dist-ad demo oct runtime.device=cuda run_dir=runs/gpu-oct
	$(BIN)/dist-ad launch oct_features size=demo data.source=phantoms cluster=local runtime.device=cuda run_dir=runs/gpu-features
