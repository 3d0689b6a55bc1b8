"""A trainer saves before any of its steps, and goes on in the middle of that epoch."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tianshou.trainer import OffPolicyTrainer, OnlineTrainer
from torch.optim import Optimizer

from hvdrl.adapter import Attributes, Loop, Patches, Session
from hvdrl.adapters.tianshou.replay import Transitions

_COUNTERS = "_env_step _env_episode _best_score _best_reward _best_reward_std _best_epoch _stop_fn_flag"
_OF_THE_LAUNCH = ("max_epochs", "verbose", "show_progress", "resume_from_log")
_OF_ALGORITHMS = ["_iter", "_cnt", "critic_gradient_step"]


@contextmanager
def resumable(trainer: Any) -> Iterator[None]:
    """Around `run`."""
    patches = Patches()
    with Session.current().disk.loop() as loop:
        if not loop.saves:
            yield
            return
        progress = _Progress(loop, trainer)
        for name in ("reset", "execute_epoch", "_training_step", "_test_step"):
            patches.wrap(type(trainer), name, progress.only_for_own(getattr(progress, name.lstrip("_"))))
        try:
            yield
        finally:
            patches.undo()
        loop.finish(progress.step)


class _Progress:
    def __init__(self, loop: Loop, trainer: Any) -> None:
        self._loop, self._trainer = loop, trainer
        self._counts = {"epochs": 0, "in_epoch": 0, "updates": 0}
        self._resetting = False
        self._restored: dict[str, Any] | None = None

    @property
    def step(self) -> int:
        return int(
            self._trainer._env_step if isinstance(self._trainer, OnlineTrainer) else self._counts["updates"]
        )

    def only_for_own(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        return lambda original, trainer, *a, **k: (
            wrapper(lambda: original(trainer, *a, **k))
            if trainer is self._trainer
            else original(trainer, *a, **k)
        )

    def reset(self, original: Callable[[], None]) -> None:
        """The end of `reset` clears some counters."""
        trainer, self._resetting, self._restored = self._trainer, True, None
        original()
        self._resetting = False
        if self._restored is None:
            self._restore()
        elif self._loop.step:
            Attributes(trainer, []).load_state_dict(self._restored)

    def _restore(self) -> None:
        """It comes before the opening test, which only the first launch plays."""
        trainer, counts, loop, params = self._trainer, self._counts, self._loop, self._trainer.params
        counts.update(epochs=trainer._epoch, updates=trainer._current_update_step)
        loop.extras = {"running": trainer}
        loop.settings = {
            "trainer": {k: v for k, v in vars(params).items() if _is_number(v) and k not in _OF_THE_LAUNCH},
            "algorithm": {
                k: v for k, v in vars(trainer.algorithm).items() if _is_number(v) and k != "training"
            },
        }
        things = {
            **_parts(trainer.algorithm),
            "trainer": Attributes(trainer, _COUNTERS.split()),
            "counts": counts,
        }
        collector, buffers = getattr(trainer.params, "training_collector", None), {}
        if collector is None:
            things["sampler"] = trainer._buffer._random_state
            if loop.step:  # It gets the checkpoint's state, and must get no seed afterwards.
                Session.current().data.fresh_seed(trainer._buffer)
        elif (normaliser := getattr(collector.env, "obs_rms", None)) is not None:
            things["obs_rms"] = normaliser
        if isinstance(trainer, OffPolicyTrainer):
            buffers["buffer"] = Transitions(trainer.params.training_collector.buffer)
        loop.restore(things, buffers)
        trainer._epoch, trainer._current_update_step, trainer.params = (
            counts["epochs"],
            counts["updates"],
            params,
        )
        if collector is not None and loop.step and loop.starts_anew(collector.env):
            collector.reset_env()
            Transitions(collector.buffer).cut()
        self._restored = Attributes(trainer, _COUNTERS.split()).state_dict()

    def test_step(self, original: Callable[[], Any]) -> Any:
        """After a resume, the opening test would save its model as the best."""
        if self._resetting:
            self._restore()
        return None if self._resetting and self._loop.step else original()

    def execute_epoch(self, original: Callable[[], Any]) -> Any:
        trainer, params = self._trainer, self._trainer.params
        if done := self._counts["in_epoch"]:
            trainer.params = dataclasses.replace(
                params, epoch_num_steps=max(1, params.epoch_num_steps - done)
            )
        try:
            result = original()
        finally:
            trainer.params = params if done else trainer.params
        self._counts.update(epochs=trainer._epoch, in_epoch=0)
        return result

    def training_step(self, original: Callable[[], Any]) -> Any:
        self._loop.between_steps(self.step)
        result = original()
        self._counts["in_epoch"] += int(result.get_steps_in_epoch_advancement())
        self._counts["updates"] += 1
        return result


class _Weights(torch.nn.Module):
    """An algorithm's own `state_dict` lacks some optimizers, and does not load if the algorithm wraps another."""

    def __init__(self, algorithm: Any) -> None:
        super().__init__()
        vars(self)["algorithm"] = algorithm

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        found = vars(self)["algorithm"].state_dict(*args, **kwargs)
        return {key: value for key, value in found.items() if not key.endswith("_optimizers")}

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        return torch.nn.Module.load_state_dict(vars(self)["algorithm"], state_dict, strict, assign)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def _parts(algorithm: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {"algorithm": _Weights(algorithm)}
    for path, module in algorithm.named_modules(prefix="algorithm"):
        own = vars(module)
        optimizers = [*(wrapper._optim for wrapper in own.get("_optimizers", ())), *own.values()]
        parts |= {
            f"{path} optimizer {n}": o
            for n, o in enumerate(o for o in optimizers if isinstance(o, Optimizer))
        }
        parts |= {f"{path} scheduler {n}": found for n, found in enumerate(own.get("lr_schedulers", ()))}
        parts |= {
            f"{path}.{k}": v
            for k, v in own.items()
            if isinstance(v, torch.Tensor) and v.requires_grad and v.is_leaf
        }
        for owner in (module, own.get("discounted_return_computation")):
            if hasattr(owner, "ret_rms"):
                parts[f"{path}.ret_rms"] = owner.ret_rms
        if counters := [name for name in _OF_ALGORITHMS if name in own]:
            parts[f"{path} counters"] = Attributes(module, counters)
    return parts
