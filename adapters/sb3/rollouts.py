"""`rollout_quorum`: a late rank ends its rollout early, and takes as many steps as the others on smaller batches."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from hvdrl.adapter import Patches, Rollouts, Session
from hvdrl.adapters.sb3.pacing import cut

_LEAST = 0.25  # Of a rollout, as in DD-PPO.


class Cutting:
    """Follows the rollouts of one call of `learn`."""

    def __init__(self, rollouts: Rollouts, model: Any, patches: Patches) -> None:
        self._rollouts = rollouts
        self._model = model
        self._buffer = model.rollout_buffer
        self._whole = self._length = model.n_steps
        batches = -(-self._whole * model.n_envs // getattr(model, "batch_size", self._whole * model.n_envs))
        self._least = max(_LEAST * self._whole, 2 * batches / model.n_envs)
        self._open = False
        patches.wrap(type(model), "collect_rollouts", self._collect)
        patches.wrap(type(self._buffer), "get", self._get)
        patches.on_undo(self._restore)

    def begin(self) -> None:
        self._rollouts.begin()
        self._open = True

    def is_over(self, steps: int) -> bool:
        """After each environment step."""
        if self._rollouts.is_late() and steps >= self._least:
            self._length = steps
        return steps == self._length

    def finish(self) -> None:
        self._rollouts.finish()

    def end(self) -> None:
        """A collective."""
        if self._open:
            self._open = False
            ranks = self._rollouts.weigh(self._length)
            share = sum(ranks.values()) / len(ranks) / self._whole
            Session.current().record.log_metrics({"hvdrl/rollout_share": share}, self._model.num_timesteps)

    def __gt__(self, steps: int) -> bool:
        """The loop asks `steps < n_rollout_steps`, and has stored them by then."""
        buffer = self._buffer
        if steps == self._length < self._whole:
            vars(buffer).update(
                {name: cut(value, self._whole, steps) for name, value in vars(buffer).items()}
            )
            buffer.buffer_size, buffer.full = steps, True
        return steps < self._length

    def _collect(
        self,
        original: Callable[..., bool],
        model: Any,
        env: Any,
        callback: Any,
        buffer: Any,
        *a: Any,
        **k: Any,
    ) -> bool:
        if model is self._model:
            self._restore()
            a, k = ((self, *a[1:]), k) if a else (a, k | {"n_rollout_steps": self})
        return original(model, env, callback, buffer, *a, **k)

    def _get(self, original: Callable[..., Iterator[Any]], buffer: Any, batch_size: int | None = None) -> Any:
        if buffer is not self._buffer or self._length == self._whole or batch_size is None:
            return original(buffer, batch_size)
        batches = -(-self._whole * buffer.n_envs // batch_size)
        return islice(original(buffer, self._length * buffer.n_envs // batches), batches)

    def _restore(self) -> None:
        self._rollouts.release()
        self._length = self._buffer.buffer_size = self._whole
