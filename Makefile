PYTHON ?= python3
# Found before $(VENV) joins the PATH, so that no other environment is built on top of it.
override PYTHON := $(shell command -v "$(PYTHON)" || echo "$(PYTHON)")
VENV ?= .venv
RANKS ?= 2
SEED ?= 0
GPU_HOST ?= .venv-gpu-host

export PATH := $(abspath $(VENV))/bin:$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: setup setup-rllib setup-lightzero demo test test-thorough test-slow test-rllib test-lightzero test-hosts test-slurm test-ui test-all
.PHONY: test-slurm-current test-oldest gpu-kit test-gpu rehearse-gpu-kit
.PHONY: soak check-packaging check-nccl-build lint format bench clean

setup: $(VENV)/.ready

$(VENV)/.ready: setup.py scripts/setup.sh $(wildcard hvdrl/install/*.py)
	PYTHON="$(PYTHON)" bash scripts/setup.sh "$(VENV)"
	touch $@

# These libraries' pins clash with the others'. Their environments reuse the cached Horovod wheel.
setup-rllib: .venv-rllib/.ready
setup-lightzero: .venv-lightzero/.ready

.venv-%/.ready: setup.py scripts/setup.sh requirements/lightzero.txt
	PYTHON="$(PYTHON)" bash scripts/setup.sh .venv-$* $*
	touch $@

demo: setup
	timeout 600 hvdrl run -np $(RANKS) examples/d3rlpy_pendulum.py --algo cql --seed $(SEED)
	@echo "To see the run: $(VENV)/bin/hvdrl ui"

test: setup
	bash scripts/isolate.sh python -m pytest -m "not slow and not thorough" $(ARGS)

test-thorough: setup
	bash scripts/isolate.sh python -m pytest -m "thorough and not slow" $(ARGS)

test-slow: setup
	bash scripts/isolate.sh python -m pytest -m slow $(ARGS)

test-rllib test-lightzero: test-%: setup-%
	PATH="$(abspath .venv-$*)/bin:$$PATH" bash scripts/isolate.sh python -m pytest tests/separate/test_$*.py $(ARGS)

# The first two need root, with openssh-server and with Slurm. The third needs Chromium.
test-hosts test-slurm test-ui: test-%: setup
	bash scripts/isolate.sh python -m pytest tests/separate/test_$*.py $(ARGS)

# The same on Debian 13's Slurm, which debootstrap fetches into a folder.
test-slurm-current: .slurm-current/.ready
	SLURM_ROOT="$(abspath .slurm-current)" $(MAKE) test-slurm

.slurm-current/.ready:
	debootstrap --variant=minbase --include=slurmctld,slurmd,slurm-client,munge trixie .slurm-current
	touch $@

test-oldest: .venv-oldest/.ready
	PYTHONPATH="$(abspath .venv-oldest)" bash scripts/isolate.sh python -m pytest tests/adapters/test_conformance.py \
		-k "d3rlpy or lightning or optuna or stable_baselines3" $(ARGS)

.venv-oldest/.ready: requirements/oldest.txt | setup
	rm -rf .venv-oldest
	python -m pip install -q --no-deps --target .venv-oldest -r $<
	touch $@

test-all: test test-thorough test-slow test-oldest test-rllib test-lightzero test-hosts test-slurm test-slurm-current test-ui

gpu-kit: setup
	bash scripts/gather_gpu_kit.sh .gpu-kit

# On the GPU host, with its own Python and no set-up. STEPS chooses among tests, demo, scaling, large and prefetch.
test-gpu:
	ARGS="$(ARGS)" bash scripts/isolate.sh "$(PYTHON)" scripts/run_gpu_kit.py $(STEPS) $(KIT_FLAGS)

# The same on CPUs, on a stand-in for that host. PYTHON must be 3.12.
rehearse-gpu-kit: $(GPU_HOST)/.ready
	rm -rf .venv-gpu
	$(MAKE) test-gpu PYTHON="$(abspath $(GPU_HOST))/bin/python" KIT_FLAGS=--rehearsal

$(GPU_HOST)/.ready: requirements/gpu-host.txt
	"$(PYTHON)" -m venv --clear $(GPU_HOST)
	$(GPU_HOST)/bin/pip install -q -r $<
	touch $@

soak: setup
	bash scripts/isolate.sh python -m tests.resume.soak --seed $(SEED) $(ARGS)

check-packaging: setup
	PYTHON="$(PYTHON)" bash scripts/check_packaging.sh

check-nccl-build: setup
	PYTHON="$(PYTHON)" bash scripts/check_nccl_build.sh .venv-cuda

lint: setup
	ruff check .
	ruff format --check .
	bash scripts/typecheck.sh

format: setup
	ruff format .
	ruff check --fix .

bench: setup
	hvdrl bench $(ARGS)

clean:
	rm -rf $(VENV) .venv-cuda .venv-gpu $(GPU_HOST) .venv-oldest .venv-rllib .venv-lightzero .slurm-current build *.egg-info
