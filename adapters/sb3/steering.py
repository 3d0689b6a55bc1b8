"""Stands between an algorithm's loop and its callback, which hears of every point where ranks must agree."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from hvdrl.adapter import Attributes, Loop, Session, Sooner
from hvdrl.adapters.sb3.pacing import Callbacks
from hvdrl.adapters.sb3.rollouts import Cutting
from hvdrl.adapters.sb3.splitting import Division

_POOL_EVERY = 500  # An off-policy algorithm's steps. An on-policy one pools after each rollout.
_SHORTEST_PERIOD = 64  # A2C's rollouts have 5 steps.


class Call(NamedTuple):
    """One call of `learn`."""

    model: Any
    loop: Loop
    sooner: Sooner | None = None
    cutting: Cutting | None = None
    division: Division | None = None


class Steering:
    """The callback that the loop sees. It passes every call on to the script's own."""

    calling: ClassVar["Steering | None"] = None
    """The one whose script's `on_step` is running."""

    def __init__(
        self, call: Call, callback: Any, may_stop: bool, restore: Callable[[list[Any]], None]
    ) -> None:
        self._restore = restore
        model, self._loop, sooner, self._cutting, self._division = call
        self._factor = sooner.factor if sooner else 1
        jumps = (self._factor > 1 and not (self._division and self._division.others)) or self._cutting
        self._jumping = Callbacks(sooner, model, callback) if sooner and jumps else None
        self._first_step = model.num_timesteps
        self._model = model
        self._callback = callback
        self._may_stop = may_stop
        self._session = Session.current()
        self._on_policy = isinstance(model, OnPolicyAlgorithm)
        self._in_rollout = self._unpooled = self._began = 0
        self._stopped = False
        self.update_locals = callback.update_locals

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def on_training_start(self, local: dict[str, Any], module: dict[str, Any]) -> None:
        """A callback may set its counters there, so a checkpoint is loaded afterwards."""
        self._callback.on_training_start(local, module)
        self._loop.extras["steering"] = Attributes(self, {"unpooled": "_unpooled"})
        self._restore(list(_with_children(self._callback)))

    def record(self) -> None:
        record_as(self._model)

    def before_rollout(self) -> None:
        self._release_kl_limit()
        self._loop.between_steps(self._model.num_timesteps - self._first_step)

    def on_rollout_start(self) -> None:
        self._release_kl_limit()
        self._in_rollout, self._began = 0, self._model.num_timesteps
        self._callback.on_rollout_start()
        if self._cutting:
            self._cutting.begin()

    def on_step(self) -> bool:
        """In an on-policy rollout ranks do not wait for each other: a stop reaches them at its last step."""
        self._in_rollout += 1
        left = self._model.n_steps - self._in_rollout if self._on_policy else 0
        at_end = self._cutting.is_over(self._in_rollout) if self._cutting else not left
        # A rollout that is cut short counts as whole, so the ranks' counters stay equal.
        counted = 1 + left * at_end
        self._unpooled += counted
        times = self._division.times(self._in_rollout) if self._division else self._factor * counted
        others = self._division.others if self._division else 0
        self._model.num_timesteps += others
        outer, Steering.calling = Steering.calling, self
        try:
            go_on = self._jumping.call(times) if self._jumping else self._callback.on_step()
        finally:
            Steering.calling = outer
        self._session.record.count_env_steps(self._model.n_envs - others)
        if self._stopped:
            return False
        if self._cutting and (at_end or not go_on):
            self._cutting.finish()
        return self.agree(bool(go_on)) if self._may_stop and (at_end or not go_on) else True

    def agree(self, go_on: bool) -> bool:
        """A collective. Whether every rank's callbacks want to go on."""
        ranks = self._session.group.gather(
            "ask the callbacks whether to stop", (go_on, self._model.num_timesteps)
        )
        self._stopped = not all(answer for answer, _ in ranks.values())
        if self._stopped:
            self._model.num_timesteps = min(steps for _, steps in ranks.values())
        return not self._stopped

    def on_rollout_end(self) -> None:
        if self._cutting:
            self._cutting.end()
        if self._division and self._on_policy:  # The ranks' rollouts may differ in length.
            period = _SHORTEST_PERIOD * self._model.n_envs
            self._unpooled = _SHORTEST_PERIOD * (self._model.num_timesteps // period - self._began // period)
        if self._unpooled >= (_SHORTEST_PERIOD if self._on_policy else _POOL_EVERY):
            self._unpooled = 0
            self._session.model.pool()
        self._callback.on_rollout_end()
        if self._session.distributed and getattr(self._model, "target_kl", None) is not None:
            self._model.target_kl = _KlLimit(self._model.target_kl)

    def on_training_end(self) -> None:
        self._release_kl_limit()
        if self._cutting:
            self._cutting.end()
        self._session.model.check()
        self._loop.finish(self._model.num_timesteps - self._first_step)
        self._callback.on_training_end()
        self._session.record.log_file("model.zip", self._model.save)
        if normaliser := self._model.get_vec_normalize_env():
            self._session.record.log_file("model_vecnormalize.pkl", normaliser.save)

    def _release_kl_limit(self) -> None:
        if isinstance(getattr(self._model, "target_kl", None), _KlLimit):
            self._model.target_kl = float(self._model.target_kl)


def record_as(model: Any) -> None:
    """The run's records are this model's from now on."""
    Session.current().record.record_as(model, attrgetter("num_timesteps"), type(model).save, ".zip")


class _KlLimit(float):
    """PPO tests `kl > 1.5 * target_kl` in the middle of `train`. Through this, it is the same on all ranks."""

    def __rmul__(self, factor: Any) -> Any:
        return _AnyAbove(factor * float(self))

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


class _AnyAbove:
    __array_ufunc__ = None  # So that NumPy leaves the comparison to `__lt__`.

    def __init__(self, limit: float) -> None:
        self._limit = limit

    def __lt__(self, kl: Any) -> bool:
        session = Session.current()
        if session.work.splits:
            return session.work.averaged({"kl": float(kl)})["kl"] > self._limit
        return session.group.any("test the KL limit", kl > self._limit)


def _with_children(callback: Any) -> Iterator[Any]:
    yield callback
    children = (
        callback.callbacks if isinstance(callback, CallbackList) else [getattr(callback, "callback", None)]
    )
    for child in filter(None, children):
        yield from _with_children(child)
