#!/usr/bin/env bash
# Makes a virtual environment with hvdrl, its test tools and Horovod. `make setup` runs it.
# A second argument, rllib or lightzero, names a library whose pins need an environment of its own.
set -euo pipefail
venv=$1
library=${2:-}
python=${PYTHON:-python3}
tested_torch=2.13.0

missing=()
need() { "${@:2}" >/dev/null 2>&1 || missing+=("$1"); }
need g++ command -v c++
need make command -v make
need libopenmpi-dev command -v mpicxx
need openmpi-bin command -v mpirun
[ "$(id -u)" != 0 ] || need iproute2 command -v ip # For the tests' namespaces, which only root can make.
need python3-venv "$python" -c "import ensurepip"
need python3-dev "$python" -c "import os, sysconfig; os.stat(sysconfig.get_path('include') + '/Python.h')"
if ((${#missing[@]})); then
    sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo -n)
    if ! { command -v apt-get && "${sudo[@]}" true; } >/dev/null 2>&1; then
        echo "System packages are missing. Run this, or its equivalent on your system, then make again:" >&2
        echo "    sudo apt-get install -y ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing ${missing[*]}"
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
fi

if [ ! -x "$venv/bin/python" ]; then
    # A torch that is installed already is shared with the new environment, not replaced.
    torch_home=$("$python" -c "import torch; print(torch.__path__[0] + '/..')" 2>/dev/null || true)
    "$python" -m venv "$venv"
    if [ -n "$torch_home" ]; then
        realpath "$torch_home" >"$("$venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")/torch.pth"
    fi
fi
pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }

if ! "$venv/bin/python" -c "import torch" 2>/dev/null; then
    echo "Installing torch $tested_torch"
    if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
        pip install -q "torch==$tested_torch"
    else
        pip install -q "torch==$tested_torch+cpu" 2>/dev/null || {
            echo "pip's indexes have no CPU build of torch, so the larger default build is used."
            echo "To get the CPU build, set PIP_EXTRA_INDEX_URL to PyTorch's CPU index and run make clean setup."
            pip install -q "torch==$tested_torch"
        }
    fi
fi

echo "Installing hvdrl"
torch=$("$venv/bin/python" -c "from importlib.metadata import version; print(version('torch'))")
case $library in
rllib) pip install -q "torch==$torch" -e ".[rllib]" pytest ;;
lightzero)
    pip install -q "torch==$torch" -r requirements/lightzero.txt -e .
    pip install -q --no-deps LightZero==0.2.0 DI-engine==0.5.3
    ;;
*) pip install -q "torch==$torch" -e ".[d3rlpy,lightning,optuna,sb3,tianshou,torchrl,dev]" ;;
esac
"$venv/bin/hvdrl" install-horovod
