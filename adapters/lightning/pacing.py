"""`sooner`: an epoch is divided among the ranks already, so what is left is the trainer's counts of steps."""

import re
from typing import Any

from hvdrl.adapter import Sooner

_IN_STEPS = re.compile(
    r"(^|_)(tau|polyak|ema_decay|sync_rate|target_update\w*|warm_?(up|start)_(steps|size)|eps\w*_(frame|steps)|"
    r"replay_size|buffer_size)$"
)


def scale(sooner: Sooner, trainer: Any, module: Any) -> None:
    """Before `fit`."""
    own = [name for name in {**vars(module), **module.hparams} if _IN_STEPS.search(name)]
    if own and not sooner.by_script:
        sooner.refuse(
            f"{type(module).__name__}'s own {', '.join(own)}",
            "Pass each through hvdrl.scale_count() or hvdrl.scale_tau()",
        )
    loop = trainer.fit_loop.epoch_loop
    counts = [(loop, "max_steps"), (loop, "min_steps"), (trainer, "log_every_n_steps")]
    counts += [(trainer, "val_check_interval"), (trainer, "limit_train_batches")]
    counts += [(callback, "_every_n_train_steps") for callback in trainer.checkpoint_callbacks]
    for owner, name in counts:
        if type(steps := getattr(owner, name, None)) is int:
            sooner.set(owner, name, sooner.count(name.lstrip("_"), steps))


def require_scaled(sooner: Sooner, trainer: Any, asked_for_steps: bool) -> None:
    """As the training starts, when the loaders and the schedulers exist."""
    if sooner.by_script:
        return
    if not asked_for_steps and any(found.interval == "step" for found in trainer.lr_scheduler_configs):
        sooner.refuse(
            "a scheduler with interval='step', whose length hvdrl does not see",
            "Size it by trainer.estimated_stepping_batches or hvdrl.scale_count()",
        )
    loaders = trainer.fit_loop._combined_loader.flattened
    streams = any(not hasattr(getattr(loader, "dataset", None), "__getitem__") for loader in loaders)
    if streams and trainer.max_steps < 0 and type(trainer.limit_train_batches) is not int:
        sooner.refuse("the epochs of an IterableDataset", "Give the Trainer max_steps or limit_train_batches")
