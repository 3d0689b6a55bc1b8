PYTHON ?= python3
VENV ?= .venv
RANKS ?= 2
SEED ?= 0

export PATH := $(abspath $(VENV))/bin:$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: setup setup-rllib setup-lightzero demo test test-slow test-rllib test-lightzero test-hosts test-all
.PHONY: check-nccl-build lint format bench clean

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
	@echo "To see the run: $(VENV)/bin/mlflow ui --backend-store-uri sqlite:///mlflow.db, then open http://127.0.0.1:5000"

test: setup
	bash scripts/isolate.sh python -m pytest -m "not slow" $(ARGS)

test-slow: setup
	bash scripts/isolate.sh python -m pytest -m slow $(ARGS)

test-rllib test-lightzero: test-%: setup-%
	PATH="$(abspath .venv-$*)/bin:$$PATH" bash scripts/isolate.sh python -m pytest tests/separate/test_$*.py $(ARGS)

test-hosts: setup
	bash scripts/isolate.sh python -m pytest tests/separate/test_hosts.py $(ARGS)

test-all: test test-slow test-rllib test-lightzero test-hosts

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
	rm -rf $(VENV) .venv-cuda .venv-rllib .venv-lightzero build *.egg-info
