#!/usr/bin/env bash
# Proves that `hvdrl install-horovod` builds with NCCL for a CUDA torch. It needs a CUDA toolkit, and no GPU.
set -euo pipefail
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install -q "torch==${TORCH:-2.14.1}" -e .
HOROVOD_BUILD_CUDA_CC_LIST=${HOROVOD_BUILD_CUDA_CC_LIST:-90} "$venv/bin/hvdrl" install-horovod

cat >"$venv/step.py" <<'PYTHON'
import horovod.torch as hvd
import torch

import hvdrl

weight = torch.zeros(1, device=hvdrl.device(), requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1)
(weight * (1 + hvdrl.rank())).sum().backward()
optimizer.step()
assert hvd.nccl_built() and weight.item() == -1.5
print(f"Horovod has NCCL {hvd.nccl_built()}, and two ranks stepped on {hvdrl.device()} with torch {torch.__version__}.")
PYTHON
bash scripts/isolate.sh timeout 300 "$venv/bin/hvdrl" run -np 2 --transport horovod --share-gpus --no-tracking "$venv/step.py"
