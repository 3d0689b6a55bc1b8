#!/usr/bin/env bash
# Checks types and the direction of imports, on the source as it is installed, with `adapters/` and `benchmarks/` inside `hvdrl/`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tree=$root/build/typecheck
rm -rf "$tree"
mkdir -p "$tree"
cp -rp "$root/hvdrl" "$root/examples" "$tree"
cp -rp "$root/adapters" "$root/benchmarks" "$tree/hvdrl"
cd "$tree"
mypy --config-file "$root/pyproject.toml" --cache-dir "$root/.mypy_cache" --explicit-package-bases hvdrl examples
PYTHONPATH=$tree lint-imports --config "$root/pyproject.toml" --no-cache
