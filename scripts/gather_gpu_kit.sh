#!/usr/bin/env bash
# Gathers what a GPU host with no network lacks, for Python 3.12 on x86-64. `make gpu-kit` runs it.
set -euo pipefail
kit=$1
most_megabytes=48
pip() { python -m pip --disable-pip-version-check -q "$@"; }

rm -rf "$kit/wheels"
mkdir -p "$kit/wheels"
# Gym has no wheel of its own, and is pure Python.
pip wheel --no-deps -w "$kit/wheels" "$(grep '^gym==' requirements/gpu-kit.txt)"
pip download --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
    --find-links "$kit/wheels" -d "$kit/wheels" -r requirements/gpu-kit.txt
python - "$kit" <<'PYTHON'
import sys
from functools import partial
from pathlib import Path

from hvdrl.install import installer, source

kit = Path(sys.argv[1])
source.fetch(kit, partial(installer.run, log=kit / "horovod.log", say=print))
PYTHON
rm "$kit/horovod.txt" "$kit/horovod.log"

bytes=$(du -sb "$kit" | cut -f1)
if ((bytes > most_megabytes * 1000000)); then
    echo "$kit has grown to $((bytes / 1000000)) MB, and may have $most_megabytes. Trim requirements/gpu-kit.txt." >&2
    exit 1
fi
echo "$kit has $((bytes / 1000000)) MB. Copy this folder with the clone to the GPU host, and run make test-gpu there."
