# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PEERS ?= .venv/peers
GPU_PYTHON ?= 3.12

.PHONY: demo test test-all test-cloud test-gpu gpu-wheels soak lint bench bench-peers bench-large

demo: .venv/examples
	$(BIN)/elastic-train submit examples/digits.py --chaos 20s --checkpoint-every 5s -- --pause 0.1

# At most 6 minutes on 2 cores: the decisions, the simulation, the main fault stories, and one recovery on real Ray.
QUICK := tests/unit tests/docs/test_pages.py tests/simulation tests/recovery/test_losses.py
QUICK_ON_RAY := tests/cluster/test_node_loss.py
test: .venv/dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(QUICK)
	$(BIN)/python -m pytest $(QUICK_ON_RAY)

# What `make test` leaves out. Two Ray clusters at once would starve a small machine, so those tests run one at a time.
test-all: .venv/dev
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(QUICK:%=--ignore %) tests/recovery tests/docs
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile tests/frameworks
	$(BIN)/python -m pytest --ignore $(QUICK_ON_RAY) tests/cluster

# Needs root, MinIO, sshd, rsync, iproute2 and nftables. Both stories mostly wait, so they run side by side.
test-cloud: .venv/dev
	export PYTHON=$(CURDIR)/$(BIN)/python; \
		tests/cloud/run tests/cloud/test_no_idle_bill.py & \
		tests/cloud/run tests/cloud --ignore tests/cloud/test_no_idle_bill.py; \
		failed=$$?; wait $$! && exit $$failed

# With the machine's own Python, which has the CUDA build of torch. What it lacks comes from .gpu-wheels.
# That may be a newer pytest, so the machine's own plugins are left out.
test-gpu:
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m tests.gpu.wheels -m pytest -p pytest_timeout -m gpu tests/gpu

# For a GPU machine with no network. Run it where pip works, and copy .gpu-wheels along with the checkout.
GATHER = $(PYTHON) -m pip download --quiet --dest .gpu-wheels --only-binary :all: --python-version $(GPU_PYTHON) \
	--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --constraint constraints.txt
gpu-wheels:
	rm -rf .gpu-wheels
	$(GATHER) --requirement tests/gpu/wheels.txt
	$(GATHER) --no-deps --requirement tests/gpu/wheels-without-torch.txt

# About three hours. Its last parts need root, MinIO, iproute2 and nftables.
soak: .venv/dev
	SCHEDULES=$${SCHEDULES:-100000} SEED=$${SEED:-$$(date +%s)} \
		$(BIN)/python -m pytest --numprocesses auto --timeout 0 -rP tests/simulation
	$(BIN)/python -m pytest -m soak tests/cluster
	$(BIN)/python -m tests.gpu.evidence --cpu --seconds 1800 --out build/evidence
	for seed in $${SEEDS:-1 2 3}; do SEED=$$seed PYTHON=$(CURDIR)/$(BIN)/python tests/soak/run || exit; done
	BITWISE=1 SEED=4 PYTHON=$(CURDIR)/$(BIN)/python tests/soak/run
	SHARDED=1 SEED=5 PYTHON=$(CURDIR)/$(BIN)/python tests/soak/run
	TRAINER=1 SEED=6 PYTHON=$(CURDIR)/$(BIN)/python tests/soak/run

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs MinIO. ARGS=--plan says how long it takes, and ARGS=--help how to choose parts.
bench: .venv/dev bench-peers
	$(BIN)/python -m benchmarks --peers $(PEERS) $(ARGS)

bench-peers: $(PEERS)/installed

$(PEERS)/installed: benchmarks/peers.txt constraints.txt | $(BIN)/python
	$(BIN)/python -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet "$$(grep ^torch== constraints.txt)"
	$(PEERS)/bin/python -m pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	touch $@

# Needs MinIO, 14 GB of memory and 18 GB of disk.
bench-large: .venv/dev
	$(BIN)/python -m benchmarks.large_state

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/examples .venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$$(grep ^torch== constraints.txt)"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(@F)]'
	touch $@
