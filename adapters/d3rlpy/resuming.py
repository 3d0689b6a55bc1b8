"""Checkpoints for d3rlpy's loops. These always count from zero, so the steps that are done pass with no work."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import d3rlpy.algos.qlearning.base
import d3rlpy.algos.transformer.base
import d3rlpy.base
from d3rlpy.algos import QLearningAlgoBase, TransformerAlgoBase
from d3rlpy.logging import D3RLPyLogger
from torch.optim.lr_scheduler import LRScheduler

from hvdrl.adapter import Attributes, Axis, Loop, Patches, Session, Variables, user_frames
from hvdrl.adapters.d3rlpy import pacing
from hvdrl.adapters.d3rlpy.learnable import Algo
from hvdrl.adapters.d3rlpy.replay import Episodes

_SETTINGS = ("update_interval", "n_updates", "update_start_step", "random_steps")
_HELD = ("env", "eval_env", "explorer", "evaluators")


class Resumption:
    """Where one of d3rlpy's loops stands, and whether it is still passing over steps that are done."""

    def __init__(self, loop: Loop, algo: Algo, axis: Axis) -> None:
        self.loop = loop
        self.axis = axis
        """A checkpoint counts the script's steps, which mean the same on any number of ranks."""
        self.done = axis.to_own(loop.step)
        self.skipping = False
        self.step = 0
        self.results: list[tuple[int, dict[str, float]]] = []
        """Of the epochs so far, for `fit` to return."""
        self.is_online = False
        self.patches = Patches()
        self._algo = algo
        self._name: str | None = None
        self._logger: Any = None

    def patch(self) -> None:
        self.patches.wrap(D3RLPyLogger, "__init__", self._open_logger)
        self.patches.wrap_everywhere(d3rlpy.base, "save_config", self._restore)
        muted: list[tuple[Any, str]] = [
            *((D3RLPyLogger, name) for name in ("add_metric", "commit", "save_model")),
            *((base, "update") for base in (QLearningAlgoBase, TransformerAlgoBase)),
            (d3rlpy.algos.transformer.base, "evaluate_transformer_with_environment"),
        ]
        for owner, name in muted if self.loop.step else ():
            self.patches.wrap(owner, name, self.unless_done)

    def _open_logger(self, original: Callable[..., None], logger: D3RLPyLogger, /, *a: Any, **k: Any) -> None:
        """The log goes on in the folder of the first launch."""
        if self._name is not None:  # That of a training inside this one.
            return original(logger, *a, **k)
        call = inspect.signature(original).bind(logger, *a, **k)
        if name := self.loop.peek("progress", {}).get("_name"):
            call.arguments.update(experiment_name=name, with_timestamp=False)
        original(*call.args, **call.kwargs)
        self._name = logger._experiment_name

    def _restore(self, original: Callable[..., None], alg: Algo, logger: D3RLPyLogger) -> None:
        """By the time d3rlpy saves its configuration, the networks are built."""
        original(alg, logger)
        if alg is self._algo:
            self._logger = logger
            if not self.is_online:
                self.restore({})

    def restore(self, buffers: dict[str, Any]) -> None:
        things = {
            "progress": Attributes(self, {"_name": "_name", "results": "results"}),
            "log": self._logger._metrics_buffer,
        }
        self.loop.extras["algorithm"] = self._algo
        pacing.scale_networks(self._algo)
        self.loop.restore(things | _parts(self._algo), buffers)

    def before_step(self) -> None:
        self.skipping = self.step < self.done
        if not self.skipping:
            self.loop.between_steps(self.axis.to_whole(self.step))
        self.step += 1

    def unless_done(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return {} if self.skipping else function(*args, **kwargs)


@contextmanager
def _resumption(algo: Algo, given: dict[str, Any], axis: Axis) -> Iterator[Resumption]:
    with Session.current().disk.loop() as loop:
        resumption = Resumption(loop, algo, axis)
        loop.callbacks = [
            inspect.unwrap(given[name]) for name in ("callback", "epoch_callback") if given.get(name)
        ]
        loop.settings = {
            "config": algo.config.serialize_to_dict() if loop.saves else {},
            **{name: given[name] for name in _SETTINGS if name in given},
        }
        loop.extras = {name: given[name] for name in _HELD if given.get(name)}
        try:
            if loop.saves:
                resumption.patch()
            yield resumption
            if not resumption.is_online:
                loop.finish(axis.to_whole(resumption.step))
        finally:
            resumption.patches.undo()


@contextmanager
def offline(algo: Algo, given: dict[str, Any], axis: Axis) -> Iterator[Resumption]:
    """Changes the arguments of `fitter`, or of a transformer's `fit`."""
    with _resumption(algo, given, axis) as resumption:
        if resumption.loop.saves:
            given["dataset"] = _Dataset(given["dataset"], resumption)
            for name in ("callback", "epoch_callback"):
                if given.get(name):
                    given[name] = partial(resumption.unless_done, given[name])
            if given.get("evaluators"):
                given["evaluators"] = {
                    name: partial(resumption.unless_done, _on_own_dataset, evaluator)
                    for name, evaluator in given["evaluators"].items()
                }
        yield resumption


@contextmanager
def online(algo: Algo, given: dict[str, Any], buffer: Any, axis: Axis) -> Iterator[None]:
    """`fit_online`'s count is its loop variable, so there the range can simply start later."""

    def steps(original: Callable[..., Any], *args: int) -> Iterator[int]:
        if len(args) == 1 or resumption.step:
            yield from original(*args)
            return
        loop, replay, frame = resumption.loop, Episodes(buffer), next(user_frames())
        own = Variables(frame, ("observation", "rollout_return"))
        loop.extras |= {"fit_online": own, "episode": Attributes(given["buffer"], ["_rewards", "_ended"])}
        resumption.restore({"buffer": replay})
        if loop.step and loop.starts_anew(given["env"]):
            replay.cut()
            own.set("observation", given["env"].reset()[0])
            own.set("rollout_return", 0.0)
        resumption.step = resumption.done
        for step in original(args[0] + resumption.step, args[1]):
            resumption.before_step()
            yield step
        loop.finish(axis.to_whole(resumption.step))  # Now, since the last episode is about to be cut short.

    with _resumption(algo, given, axis) as resumption:
        resumption.is_online = True
        start = given["update_start_step"]
        refilled = resumption.loop.refilled_at(resumption.done, max(start, given["random_steps"]))
        given["update_start_step"] = max(start, refilled)
        module, patches = d3rlpy.algos.qlearning.base, resumption.patches
        if resumption.loop.saves:
            patches.wrap(module, "trange", steps)
            patches.replace(module, "range", patches.wrapped(range, steps))
        yield


def _on_own_dataset(evaluator: Callable[..., float], algo: Algo, dataset: "_Dataset") -> float:
    return evaluator(algo, dataset.own)


def _parts(algo: Algo) -> dict[str, Any]:
    """Under the algorithm's name, so that another algorithm's checkpoint is refused."""
    name, impl = type(algo).__name__, algo.impl
    assert impl is not None
    parts: dict[str, Any] = {name: Attributes(algo, ["_grad_step"]), "impl": Attributes(impl, ["_tokens"])}
    for key, part in impl._checkpointer.modules.items():
        if scheduler := getattr(part, "_lr_scheduler", None):
            parts[f"{key}.scheduler"] = scheduler
        parts[key] = getattr(part, "optim", part)
    # d3rlpy 2.6 wraps no optimizer, and keeps its schedulers here.
    return parts | {key: part for key, part in vars(impl).items() if isinstance(part, LRScheduler)}


class _Dataset:
    """The loop draws a batch first thing in a step, after all the work of the step and the epoch before."""

    def __init__(self, own: Any, resumption: Resumption) -> None:
        self.own = own
        self._resumption = resumption

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def sample_transition_batch(self, batch_size: int) -> Any:
        self._resumption.before_step()
        return None if self._resumption.skipping else self.own.sample_transition_batch(batch_size)

    def sample_trajectory_batch(self, batch_size: int, length: int) -> Any:
        self._resumption.before_step()
        return None if self._resumption.skipping else self.own.sample_trajectory_batch(batch_size, length)
