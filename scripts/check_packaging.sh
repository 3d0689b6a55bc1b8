#!/usr/bin/env bash
# Installs the last commit as a wheel, an sdist and a git URL, each into an empty environment outside the
# checkout, and runs the README's script there. Arguments choose among those three.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone -q "$root" "$work/clone"
python -m build -q --outdir "$work/dist" "$work/clone" >/dev/null
cd "$work"
awk '/^```$/ && inside {exit} inside; /^```python/ {inside=1}' clone/README.md >train.py
torch=$(python -c "from importlib.metadata import version; print(version('torch'))")

(($#)) || set -- wheel sdist git
for form; do
    case $form in
    wheel) source=file://$(echo "$work"/dist/*.whl) ;;
    sdist) source=file://$(echo "$work"/dist/*.tar.gz) ;;
    git) source=git+file://localhost$work/clone ;;
    esac
    bin=$work/$form/bin
    "${PYTHON:-python3}" -m venv "$form"
    "$bin/pip" install -q --no-compile "torch==$torch"
    "$bin/pip" install -q --no-compile "hvdrl[d3rlpy] @ $source"
    "$bin/python" - "$torch" <<'PYTHON'
import sys
from importlib import metadata, util

files = {str(path) for path in metadata.files("hvdrl")}
assert {name.partition("/")[0] for name in files if not name.startswith("..") and "-info" not in name} == {"hvdrl"}
assert {"hvdrl/py.typed", "hvdrl/adapters/d3rlpy/__init__.py"} <= files
assert (metadata.version("torch"), util.find_spec("horovod")) == (sys.argv[1], None)
PYTHON
    "$bin/hvdrl" install-horovod
    bash "$root/scripts/isolate.sh" timeout 300 "$bin/horovodrun" -np 2 "$bin/python" train.py >log 2>&1 || { cat log; exit 1; }
    grep -q "3 x Adam" log
    rm -r sac.d3 mlflow.db "$form"
    echo "The $form installs, and trains on two ranks."
done
