"""torch's optimizers: when one is built, gains parameters or steps. DDP is refused here too."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hvdrl.base.messages import log
from hvdrl.base.patches import Patches
from hvdrl.errors import UnsupportedError
from hvdrl.sync.engine import Engine

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install(patches: Patches, engine: Engine) -> None:
    """For a job of several ranks."""

    def add_group(original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        engine.note_new_group(optimizer)

    @torch.compiler.disable
    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        closure = patches.active and engine.before_step(optimizer, given if callable(given) else None)
        if not closure:
            return None
        closure = torch.compiler.disable(closure)
        return (
            ((args[0], closure, *args[2:]), kwargs)
            if len(args) > 1
            else (args, {**kwargs, "closure": closure})
        )

    @torch.compiler.disable
    def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if patches.active:
            engine.after_step(optimizer)

    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _refuse_ddp)
    on_build(patches, engine.note_built)
    patches.wrap(Optimizer, "add_param_group", add_group)
    log.debug("patch: hooks before and after every optimizer's step")
    patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)
    patches.on_undo(register_optimizer_step_post_hook(after_step).remove)
    patches.on_undo(engine.tuning.restore)


def count_steps(patches: Patches, stepped: Callable[[Optimizer], None]) -> None:
    """For a job of one process, which only needs to hear of each step."""
    log.debug("patch: a hook after every optimizer's step")
    patches.on_undo(register_optimizer_step_post_hook(lambda optimizer, *_: stepped(optimizer)).remove)


def on_build(patches: Patches, built: Callable[[Optimizer], None]) -> None:
    """Call back with each optimizer that is built."""

    def build(original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        built(optimizer)

    patches.wrap(Optimizer, "__init__", build)


def _refuse_ddp(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "DistributedDataParallel cannot be used inside an hvdrl job, which averages the gradients itself. "
        "Use the bare module, and remove the call to init_process_group."
    )
