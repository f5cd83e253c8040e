PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(BIN)/python
# An environment like the GPU image's: the oldest torch that setup.cfg allows, on Python 3.12 if that is here.
OLD_VENV ?= .venv-torch-2.11
OLD_PYTHON ?= $(firstword $(shell python3.12 -c '' 2>/dev/null && echo python3.12) \
	$(wildcard $(shell pyenv root 2>/dev/null || echo .)/versions/3.12*/bin/python3.12) $(PYTHON))
CORE_TESTS := tests/distributed tests/ops tests/networks tests/train tests/oct/test_networks.py tests/pet/performer \
	tests/pet/test_registration.py tests/pet/test_space.py tests/pet/test_threads.py

.PHONY: install demo test test-slow test-torch-2.11 test-slurm test-install lint bench gpu-checks gpu-tests gpu-bench

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml examples/own_detector/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,bench,deepspeed,mpi]' --editable examples/own_detector
	touch $@

demo: install
	$(BIN)/dist-ad demo pet

# Two files at a time, on a core each: much of a test's time is start-up, which uses one.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile

# What is slow by nature: training until something is learned, many ranks, killed jobs and compilers.
test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile -m slow

$(OLD_VENV)/installed: setup.cfg pyproject.toml
	$(OLD_PYTHON) -m venv $(OLD_VENV)
	$(PYTHON) -c "import configparser as c; s = c.ConfigParser(); s.read('setup.cfg'); print(s['options']['install_requires'])" \
		| $(OLD_VENV)/bin/pip install --quiet --no-compile --requirement /dev/stdin \
		'torch==2.11.*' 'torchvision==0.26.*' hypothesis pytest pytest-xdist
	touch $@

test-torch-2.11: $(OLD_VENV)/installed
	OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)" $(OLD_VENV)/bin/pytest --numprocesses=2 --dist=loadfile -m '' $(CORE_TESTS)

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

# Everything that needs a GPU. Where torch is already installed: make --old-file=install GPU_PYTHON=python3 gpu-checks
# The tests and demos mostly wait for the compiler, so they run side by side. The benchmark has the GPU to itself.
gpu-checks: install
	$(MAKE) --old-file=install --keep-going --jobs --output-sync gpu-tests $(GPU_DEMOS:%=gpu-demo-%)
	$(MAKE) --old-file=install gpu-bench

gpu-tests: install
	$(GPU_PYTHON) -m pytest --numprocesses=6 -m '' tests/gpu tests/ops

GPU_DEMOS := pet unet fused zero3 oct features
demo-pet := demo pet
demo-unet := launch pet_unet size=demo data.source=phantoms cluster=local
demo-fused := demo pet runtime.kernels=fused runtime.cuda_graphs=true
demo-zero3 := demo pet engine=zero3
demo-oct := demo oct
demo-features := launch oct_features size=demo data.source=phantoms cluster=local
gpu-demo-%: install
	$(GPU_PYTHON) -m dist_ad $(demo-$*) runtime.device=cuda run_dir=runs/gpu-$*

# BENCH_OPTIONS=--fast-transformers=DIR gives the peer its CUDA kernel.
gpu-bench: install
	$(GPU_PYTHON) -m dist_ad bench runtime.device=cuda --json runs/gpu-bench.json $(BENCH_OPTIONS)
