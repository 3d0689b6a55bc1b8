"""A `Trainer` saves after any batch, through its own `state_dict`. Its environments start anew."""

import copy
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from hvdrl.adapter import Attributes, Loop, Patches, Pickled, Replay, Share

_DATA = ("tensordict",)
_SETTINGS = ("optim_steps_per_batch", "frame_skip", "clip_grad_norm", "clip_norm")


class _Transitions(Pickled, Replay):
    """A buffer's own state, through the hook that fills it."""

    def __init__(self, hook: Any) -> None:
        Pickled.__init__(self, hook.state_dict, hook.load_state_dict, _DATA)
        Replay.__init__(self, hook.replay_buffer)

    def deal(self, shares: Sequence[Share]) -> int:
        buffer, parts = self.owner, []
        for share in shares:
            self.load_state_dict(share.state)
            rows = share.of(np.roll(np.arange(len(buffer)), -getattr(buffer.writer, "_cursor", 0)))
            if len(rows):
                parts.append(copy.deepcopy(buffer.storage.get(torch.as_tensor(rows))))
        buffer.empty()
        for part in self.newest(parts, buffer.storage.max_size):
            buffer.extend(part)
        return sum(map(len, parts)) - len(buffer)


def train(loop: Loop, trainer: Any, original: Callable[[Any], Any]) -> Any:
    """Call `train`, unless an earlier launch has finished it."""
    from torchrl.trainers.trainers import ReplayBufferTrainer, Trainer

    progress, patches = SimpleNamespace(finished=False, estimators=[]), Patches()
    for path in loop.peek("progress", vars(progress))["estimators"]:
        trainer.loss_module.get_submodule(path).value_estimator  # noqa: B018 - A loss builds it on first use.
    buffers = {name: hook for name, hook in trainer._modules.items() if isinstance(hook, ReplayBufferTrainer)}

    def without_buffers(function: Callable[[], Any]) -> Any:
        hooks = trainer._modules
        trainer._modules = {name: hook for name, hook in hooks.items() if name not in buffers}
        try:
            return function()
        finally:
            trainer._modules = hooks

    def read() -> dict[str, Any]:
        return {
            name: state
            for name, state in without_buffers(trainer.state_dict).items()
            if name != "loss_module"
        }

    def write(state: dict[str, Any]) -> None:
        without_buffers(
            lambda: trainer.load_state_dict({**state, "loss_module": trainer.loss_module.state_dict()})
        )

    loop.leaves = [trainer, trainer.collector, *buffers.values()]
    loop.extras = {"optimizer": trainer.optimizer}
    loop.settings = {name: getattr(trainer, name, None) for name in _SETTINGS}
    loop.restore(
        {
            "loss_module": trainer.loss_module,
            "trainer": Pickled(read, write, _DATA),
            "progress": Attributes(progress, ["finished", "estimators"]),
        },
        {name: _Transitions(hook) for name, hook in buffers.items()},
    )
    if progress.finished:
        return trainer.collector.shutdown()
    warm = loop.refilled_at(trainer.collected_frames, trainer.collector.init_random_frames) if buffers else 0

    def at_boundary(save: Callable[..., Any], own: Any, /, *args: Any, **kwargs: Any) -> None:
        save(own, *args, **kwargs)
        losses = trainer.loss_module.named_modules()
        progress.estimators = [
            path for path, loss in losses if getattr(loss, "_value_estimator", None) is not None
        ]
        if own is trainer and not kwargs.get("force_save"):
            loop.between_steps(int(trainer.collected_frames))
        elif own is trainer:  # Now, since the collector is about to shut down.
            progress.finished = True
            loop.finish(int(trainer.collected_frames))

    def once_warm(optimise: Callable[..., None], own: Any, batch: Any) -> None:
        if own is not trainer or trainer.collected_frames >= warm:
            optimise(own, batch)

    patches.wrap(Trainer, "_save_trainer_at_boundary", at_boundary)
    patches.wrap(type(trainer), "optim_steps", once_warm)
    try:
        return original(trainer)
    finally:
        patches.undo()
