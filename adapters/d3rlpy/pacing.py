"""Where steps are shared out, d3rlpy's loop takes a rank's own, while logs, files and callbacks count the script's."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from d3rlpy.dataset import FIFOBuffer

from hvdrl.adapter import Axis, Session, Sooner
from hvdrl.adapters.d3rlpy.learnable import Algo

_running: weakref.WeakKeyDictionary[Any, "Pacing"] = weakref.WeakKeyDictionary()


class Pacing:
    """Scales one call of a training loop, whose arguments are `given`."""

    def __init__(self, sooner: Sooner, algo: Algo, given: dict[str, Any]) -> None:
        self.sooner = sooner
        self.axis = Axis()
        self._first = algo.grad_step
        self._scaled = False
        self._times = 1
        if sooner.factor > 1:
            self._scale_arguments(given)
            sooner.repeat_schedulers(lambda: self._times)

    def scale_buffer(self, buffer: Any) -> None:
        """It stays at the smaller size, which is the rank's share of the script's."""
        fifo = getattr(buffer, "buffer", None)
        if isinstance(fifo, FIFOBuffer):
            limit = self.sooner.shrink("replay capacity", fifo, fifo._limit, [fifo.transition_count])
            if limit != fifo._limit:
                fifo._limit, fifo._transitions = limit, deque(fifo._transitions, limit)

    def scale_networks(self, algo: Algo) -> None:
        """Once they are built, and before a checkpoint could take a scaled value for a change of the loop's."""
        if self.sooner.retunes and not self._scaled:
            self._scaled = True
            self._scale_impl(algo.impl)

    def update(self, original: Callable[..., Any], algo: Algo, batch: Any) -> Any:
        if not self.sooner.retunes:
            return original(algo, batch)
        self.scale_networks(algo)
        self._times = len(self.axis.passed(algo.grad_step - self._first + 1))
        try:
            return original(algo, batch)
        finally:
            self._times = 1

    def _scale_arguments(self, given: dict[str, Any]) -> None:
        sooner, online = self.sooner, "env" in given
        sooner.require_whole("n_steps", given["n_steps"])
        self._whole_steps = given["n_steps"]
        axis = self.axis = sooner.epoch("n_steps_per_epoch", given["n_steps_per_epoch"])
        steps = axis.to_own(given["n_steps"]) if online else given["n_steps"] // axis.whole * axis.own
        sooner.show("n_steps", given["n_steps"], steps)
        given.update(n_steps=steps, n_steps_per_epoch=axis.own)
        by_steps = getattr(given.get("logging_strategy"), "value", None) == "steps"
        if online:
            self._count_online(given, axis)
        elif by_steps:
            given["logging_steps"] = sooner.count("logging_steps", given["logging_steps"])
        if given.get("explorer"):
            given["explorer"] = _Explorer(given["explorer"], axis)
        if own := given.get("callback"):
            given["callback"] = _at_each_step(own, axis, online)
        if own := given.get("epoch_callback"):
            given["epoch_callback"] = wraps(own, (), ())(
                lambda algo, epoch, step: own(algo, epoch, axis.to_whole(step))
            )

    def _count_online(self, given: dict[str, Any], axis: Axis) -> None:
        """The loop comes to its update at each of the rank's steps, and is told there what is due."""
        start, every, count = given["update_start_step"], given["update_interval"], given["n_updates"]
        logs = given.get("logging_steps", 1)
        own_start, whole = self.sooner.count("update_start_step", start), self._whole_steps
        self.sooner.require_whole("logging_steps", logs)

        def due(step: int) -> list[int]:
            return [at for at in axis.passed(step) if start < at <= whole and at % every == 0]

        def updates(step: int) -> int:
            return count * (step % every == 0 if self.sooner.retunes else len(due(step)))

        turn = _Turn(updates, lambda step: any(at % logs == 0 for at in due(step)))
        given.update(update_interval=turn, n_updates=turn, logging_steps=_Every(turn.logs))
        given["update_start_step"] = own_start if self.sooner.retunes else max(axis.to_own(start + 1) - 1, 0)
        given["random_steps"] = self.sooner.count("random_steps", given["random_steps"])
        if not self.sooner.retunes:
            text = f"each rank takes one in {self.sooner.factor} of the environment's steps, and all make each update"
            Session.current().record.note("split", text)

    def _scale_impl(self, impl: Any) -> None:
        """The configuration, which is what d3rlpy saves, stays as it is."""
        sooner = self.sooner
        if hasattr(impl, "_tau"):
            sooner.set(impl, "_tau", sooner.tau("tau", impl._tau))
        for name in ("target_update_interval", "warmup_steps", "rl_start_step"):
            if hasattr(impl, f"_{name}"):
                sooner.set(impl, f"_{name}", sooner.count(name, getattr(impl, f"_{name}")))


@contextmanager
def paced(algo: Algo, given: dict[str, Any]) -> Iterator[Pacing]:
    """Around a training loop. It changes the loop's arguments."""
    with Session.current().work.sooner(collects="env" in given) as sooner:
        pacing = Pacing(sooner, algo, given)
        if sooner.factor > 1:
            _running[algo] = pacing
        try:
            yield pacing
        finally:
            if _running.get(algo) is pacing:
                del _running[algo]


def update(original: Callable[..., Any], algo: Algo, batch: Any) -> Any:
    """In place of an algorithm's `update`."""
    pacing, work = _running.get(algo) if _running else None, Session.current().work
    batch = work.samples(batch)
    with work.updating():
        return pacing.update(original, algo, batch) if pacing else original(algo, batch)


def scale_networks(algo: Algo) -> None:
    """For the loop that is running."""
    if pacing := _running.get(algo):
        pacing.scale_networks(algo)


def retuned(algo: Algo) -> dict[str, Any]:
    """For the saved settings, which otherwise show a rate and a batch that `sooner` has not used."""
    pacing = _running.get(algo)
    if pacing is None or not pacing.sooner.retunes:
        return {}
    return {"retuned_by_sooner": pacing.sooner.used(algo.batch_size)}


def _at_each_step(own: Callable[..., object], axis: Axis, online: bool) -> Callable[..., None]:
    """So whatever the script does every so many steps, or at each, it does as often as in one process."""

    @wraps(own, (), ())
    def callback(algo: Algo, epoch: int, step: int) -> None:
        for passed in axis.passed(step):
            own(algo, passed // axis.whole if online else epoch, passed)

    return callback


class _Every:
    """Stands for an interval in `step % interval == 0`."""

    def __init__(self, is_due: Callable[[int], bool]) -> None:
        self._is_due = is_due

    def __rmod__(self, step: int) -> int:
        return int(not self._is_due(step))


class _Turn:
    """Stands for the interval between updates, and then for their number at that step."""

    def __init__(self, updates: Callable[[int], int], logs: Callable[[int], bool]) -> None:
        self.logs, self._updates, self._step = logs, updates, 0

    def __rmod__(self, step: int) -> int:
        self._step = step
        return 0

    def __index__(self) -> int:
        return int(self._updates(self._step))


class _Explorer:
    def __init__(self, explorer: Any, axis: Axis) -> None:
        self._explorer = explorer
        self._axis = axis

    def sample(self, algo: Algo, x: Any, step: int) -> Any:
        return self._explorer.sample(algo, x, self._axis.to_whole(step))
