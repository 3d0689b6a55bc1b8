"""`fit_online`: each rank fills a buffer from its own environment, and all start to update together."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from d3rlpy.algos import QLearningAlgoBase
from d3rlpy.dataset import create_fifo_replay_buffer

from hvdrl.adapter import Patches, Session
from hvdrl.adapters.d3rlpy import pacing, resuming, scalers
from hvdrl.adapters.d3rlpy.fitting import check_after_each_epoch
from hvdrl.adapters.d3rlpy.learnable import Algo, require_supported
from hvdrl.adapters.d3rlpy.logs import Logs

_DEFAULT_CAPACITY = 1_000_000  # d3rlpy's.


def install(patches: Patches, logs: Logs) -> None:
    """Wrap the online loop."""
    patches.wrap(QLearningAlgoBase, "fit_online", partial(_fit_online, logs))


def _fit_online(logs: Logs, original: Callable[..., None], algo: Algo, /, *a: Any, **k: Any) -> None:
    session = Session.current()
    call = inspect.signature(original).bind(algo, *a, **k)
    call.apply_defaults()
    given = call.arguments
    require_supported(algo)
    logs.begin_loop(algo, given)
    scalers.require_same(session.group, algo)
    buffer = given["buffer"]
    if buffer is None:
        buffer = create_fifo_replay_buffer(_DEFAULT_CAPACITY, env=given["env"])
    given["buffer"] = _RankBuffer(buffer, algo.batch_size, session.work.batch_size(algo.batch_size))
    with session.model.training_call(), pacing.paced(algo, given) as pace:
        pace.scale_buffer(buffer)
        logs.count_on(algo, pace.axis)
        check_after_each_epoch(given, partial(logs.reach_env_step, algo))
        with resuming.online(algo, given, buffer, pace.axis):
            original(*call.args, **call.kwargs)
        session.model.check()
    logs.save_model(algo)


class _RankBuffer:
    """What d3rlpy's loop sees of the script's buffer."""

    def __init__(self, buffer: Any, needed: int, batch_size: int) -> None:
        self._buffer = buffer
        self._needed = needed
        self._batch_size = batch_size
        self._least = 0
        self._rewards: list[float] = []
        self._ended: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    @property
    def transition_count(self) -> int:
        """The loop updates once this passes the batch size, so it is the emptiest rank's, or the sum in a split."""
        if self._least <= self._needed:
            session = Session.current()
            counts = session.group.gather("fill the buffers", self._buffer.transition_count).values()
            self._least = sum(counts) if session.work.splits and min(counts) else min(counts)
        return self._least

    def sample_transition_batch(self, batch_size: int) -> Any:
        return self._buffer.sample_transition_batch(self._batch_size)

    def append(self, observation: Any, action: Any, reward: float) -> None:
        self._buffer.append(observation, action, reward)
        self._count_episode()
        self._rewards.append(reward)
        Session.current().record.count_env_steps(1)

    def clip_episode(self, terminated: bool) -> None:
        self._buffer.clip_episode(terminated)
        self._count_episode()
        self._ended, self._rewards = self._rewards, []

    def _count_episode(self) -> None:
        """One call late, because the loop's very last clip cuts an episode short."""
        if self._ended:
            Session.current().record.count_episode(sum(self._ended), len(self._ended))
            self._ended = []
