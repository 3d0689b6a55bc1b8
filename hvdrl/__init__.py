"""Run existing PyTorch reinforcement-learning code on many GPUs or cores without rewriting it.

Each name loads its module on first use, so importing hvdrl loads neither torch, Horovod nor MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdrl.adapter.adapter import Adapter
    from hvdrl.api.apart import local, training
    from hvdrl.api.collectives import (
        all,
        any,
        barrier,
        gather,
        main_only,
        mean,
        same_random,
        shard,
        spread,
        sum,
    )
    from hvdrl.api.distribute import distribute
    from hvdrl.api.evaluation import evaluate
    from hvdrl.api.identity import is_main, local_rank, rank, size
    from hvdrl.api.metrics import log, log_artifact, log_params
    from hvdrl.api.models import assert_in_sync, broadcast
    from hvdrl.api.optimizer import DistributedOptimizer
    from hvdrl.api.resumable import cycle, forget, remember, resumable
    from hvdrl.api.scaling import scale_count, scale_rate, scale_tau
    from hvdrl.api.splitting import batch_mean, batch_std, share
    from hvdrl.base.patches import Patches
    from hvdrl.errors import (
        CheckpointError,
        HvdrlError,
        HvdrlWarning,
        Preempted,
        RankFailedError,
        SetupError,
        SyncError,
        UnsupportedError,
    )
    from hvdrl.experiment.report import compare
    from hvdrl.host.devices import device
    from hvdrl.launcher.function import launch

__version__ = "0.2.0"

_MODULES = {
    "adapter": "Adapter",
    "api.apart": "local training",
    "api.collectives": "all any barrier gather main_only mean same_random shard spread sum",
    "api.distribute": "distribute",
    "api.evaluation": "evaluate",
    "api.identity": "is_main local_rank rank size",
    "api.metrics": "log log_artifact log_params",
    "api.models": "assert_in_sync broadcast",
    "api.optimizer": "DistributedOptimizer",
    "api.resumable": "cycle forget remember resumable",
    "api.scaling": "scale_count scale_rate scale_tau",
    "api.splitting": "batch_mean batch_std share",
    "base.patches": "Patches",
    "errors": "CheckpointError HvdrlError HvdrlWarning Preempted RankFailedError SetupError SyncError UnsupportedError",
    "experiment.report": "compare",
    "host.devices": "device",
    "launcher.function": "launch",
}
_HOME = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOME.keys() - {"all", "any", "sum"})  # A star import must not hide the builtins.


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'hvdrl' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"hvdrl.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME})
