"""`sooner`: an epoch is divided among the ranks already, so what is left is the trainer's counts of steps."""

from typing import Any

from hvdrl.adapter import Sooner


def scale(sooner: Sooner, trainer: Any) -> None:
    """Before `fit`."""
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
    trained = {
        id(p) for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]
    }
    parts = {name: list(part.parameters()) for name, part in trainer.lightning_module.named_modules() if name}
    shapes = {name: [param.shape for param in params] for name, params in parts.items() if params}
    sources = [shapes[name] for name in shapes if id(parts[name][0]) in trained]
    for name in shapes:
        if "." not in name and trained.isdisjoint(map(id, parts[name])) and shapes[name] in sources:
            sooner.refuse(
                f"the updates of the target network {name}, whose rate and interval hvdrl does not see",
                "Pass them through hvdrl.scale_tau() or hvdrl.scale_count()",
            )
    if not asked_for_steps and any(found.interval == "step" for found in trainer.lr_scheduler_configs):
        sooner.refuse(
            "a scheduler with interval='step', whose length hvdrl does not see",
            "Size it by trainer.estimated_stepping_batches or hvdrl.scale_count()",
        )
    loaders = trainer.fit_loop._combined_loader.flattened
    streams = any(not hasattr(getattr(loader, "dataset", None), "__getitem__") for loader in loaders)
    if streams and trainer.max_steps < 0 and type(trainer.limit_train_batches) is not int:
        sooner.refuse("the epochs of an IterableDataset", "Give the Trainer max_steps or limit_train_batches")
