"""`batch="split"`: a trainer's collector steps only this rank's share of the environments."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from tianshou.data import AsyncCollector, Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import VectorEnvWrapper

_LAST_SEEN = ("_pre_collect_obs_RO", "_pre_collect_info_R")
_HIDDEN = "_pre_collect_hidden_state_RH"


def why_whole(collector: Any, ranks: int) -> str:
    """Why every rank has to step all of its environments. Empty if they can be divided."""
    buffer, count = collector.buffer, collector.env_num
    if count < ranks:
        return "the environments are too few"
    if not isinstance(collector, Collector) or isinstance(collector, AsyncCollector):
        return "the collector is not the plain one"
    if type(buffer) not in (VectorReplayBuffer, PrioritizedVectorReplayBuffer):
        return "the buffer is not a plain one"
    return "the buffer holds too much already" * (len(buffer) > count // ranks * buffer.buffers[0].maxsize)


class _Own(VectorEnvWrapper):
    """Some of the environments, counted from zero."""

    def __init__(self, venv: Any, rows: range) -> None:
        super().__init__(venv)
        self._ids = np.array(rows)

    def __len__(self) -> int:
        return len(self._ids)

    def reset(self, env_id: Any = None, **kwargs: Any) -> Any:
        return self.venv.reset(self._ids if env_id is None else self._ids[env_id], **kwargs)

    def step(self, action: Any, id: Any = None) -> Any:
        return self.venv.step(action, self._ids if id is None else self._ids[id])


def collect(collector: Any, rows: range, call: Callable[[], Any]) -> Any:
    """Before and after the call, the collector has all of its environments."""
    own, envs, ids = vars(collector), collector.env, np.array(rows)
    whole = {name: own[name] for name in (*_LAST_SEEN, _HIDDEN) if own[name] is not None}
    own.update({name: value[ids] for name, value in whole.items()}, env=_Own(envs, rows))
    try:
        return call()
    finally:
        collector.env = envs
        for name in filter(whole.__contains__, _LAST_SEEN):
            joined = copy.copy(whole[name]).astype(own[name].dtype, copy=False)
            joined[ids], own[name] = own[name], joined
        if own[_HIDDEN] is not None:
            own[_HIDDEN] = own[_HIDDEN][(np.arange(len(envs)) - rows.start) % len(rows)]
