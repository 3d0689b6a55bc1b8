"""Run existing PyTorch reinforcement-learning code on many GPUs or cores without rewriting it.

Each name loads its module on first use, so importing hvdrl loads neither torch, Horovod nor MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdrl.collectives import all, any, barrier, gather, main_only, mean, same_random, shard, spread, sum
    from hvdrl.comm.devices import device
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
    from hvdrl.explicit import DistributedOptimizer, assert_in_sync, broadcast, log
    from hvdrl.identity import is_main, local_rank, rank, size
    from hvdrl.jobs import distribute
    from hvdrl.plugins.adapter import Adapter
    from hvdrl.plugins.patches import Patches
    from hvdrl.resuming import cycle, resumable

__version__ = "0.1.0"

_MODULES = {
    "collectives": "all any barrier gather main_only mean same_random shard spread sum",
    "comm.devices": "device",
    "errors": "CheckpointError HvdrlError HvdrlWarning Preempted RankFailedError SetupError SyncError UnsupportedError",
    "explicit": "DistributedOptimizer assert_in_sync broadcast log",
    "identity": "is_main local_rank rank size",
    "jobs": "distribute",
    "plugins.adapter": "Adapter",
    "plugins.patches": "Patches",
    "resuming": "cycle resumable",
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
