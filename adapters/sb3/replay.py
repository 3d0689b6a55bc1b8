"""Replay buffers: in checkpoints, on another number of ranks, and in the library's own files."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import hvdrl
from hvdrl.adapter import Patches, Replay, Session, Share

_OF_THE_LAUNCH = ("env", "device", "observation_space", "action_space", "obs_shape")


def install(patches: Patches) -> None:
    """A saved buffer has all ranks' transitions, and a loaded one is dealt out."""
    Session.current().disk.know_replay(ReplayBuffer, Transitions)
    if hvdrl.size() > 1:
        patches.wrap(OffPolicyAlgorithm, "save_replay_buffer", _save)
        patches.wrap(OffPolicyAlgorithm, "load_replay_buffer", _load)


class Transitions(Replay):
    """A row has one step of each environment."""

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.owner).items() if name not in _OF_THE_LAUNCH}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.owner).update(state, buffer_size=len(state["rewards"]))

    def deal(self, shares: Sequence[Share]) -> int:
        buffer = self.owner
        rows = [share.of(_by_age(share.state)) for share in shares]
        tagged = [np.stack([np.full(len(own), number), own], 1) for number, own in enumerate(rows)]
        buffer.pos, buffer.full = 0, False
        for part in self.newest(tagged, buffer.buffer_size):
            state, end = shares[part[0, 0]].state, buffer.pos + len(part)
            for own, saved in zip(_columns(vars(buffer)), _columns(state), strict=True):
                own[buffer.pos : end] = saved[part[:, 1]]
            buffer.pos = end
            _end_episodes(buffer)
        if hasattr(buffer, "ep_start"):
            _find_episodes(buffer)
        dropped = (sum(map(len, rows)) - buffer.pos) * buffer.n_envs
        buffer.full, buffer.pos = buffer.pos == buffer.buffer_size, buffer.pos % buffer.buffer_size
        return int(dropped)

    def cut(self) -> None:
        if hasattr(self.owner, "truncate_last_trajectory"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Its advice is for `load_replay_buffer`.
                self.owner.truncate_last_trajectory()
        elif self.owner.size():
            _end_episodes(self.owner)

    def resize(self, rows: int) -> None:
        """Give it new, empty arrays."""
        buffer = self.owner

        def anew(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: anew(item) for key, item in value.items()}
            return (
                np.zeros((rows, *value.shape[1:]), value.dtype) if _is_column(value, vars(buffer)) else value
            )

        vars(buffer).update({name: anew(value) for name, value in vars(buffer).items()}, buffer_size=rows)


def _is_column(value: Any, state: Mapping[str, Any]) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:2] == state["rewards"].shape


def _columns(state: Mapping[str, Any]) -> list[np.ndarray]:
    values = [state[name] for name in sorted(state)]
    values = [part for value in values for part in (value.values() if isinstance(value, dict) else [value])]
    return [value for value in values if _is_column(value, state)]


def _by_age(state: Mapping[str, Any]) -> np.ndarray:
    """In a full buffer that keeps each observation once, the oldest row's has been overwritten."""
    if not state["full"]:
        return np.arange(state["pos"])
    return np.roll(np.arange(len(state["rewards"])), -state["pos"])[int(state["optimize_memory_usage"]) :]


def _end_episodes(buffer: Any) -> None:
    """Only a buffer that reads on from one row to the next needs to know. The others keep their rows as they are."""
    if getattr(buffer, "n_steps", 1) > 1 or hasattr(buffer, "ep_start"):
        under_way = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, under_way] = buffer.timeouts[buffer.pos - 1, under_way] = 1


def _find_episodes(buffer: Any) -> None:
    """For hindsight replay."""
    buffer.ep_length[:], buffer._current_ep_start[:] = 0, buffer.pos % buffer.buffer_size
    for env in range(buffer.n_envs):
        ends = np.flatnonzero(buffer.dones[: buffer.pos, env]) + 1
        lengths = np.diff(ends, prepend=0)
        buffer.ep_start[: buffer.pos, env] = np.repeat(ends - lengths, lengths)
        buffer.ep_length[: buffer.pos, env] = np.repeat(lengths, lengths)


def _held(buffer: Any) -> dict[str, Any]:
    """Its state, without the rows that are empty."""
    own = object.__new__(type(buffer))
    vars(own).update(vars(buffer))
    return _refilled(own, [Share(vars(buffer))], 0).state_dict()


def _refilled(buffer: Any, shares: Sequence[Share], least: int) -> Transitions:
    rows = sum(len(share.of(_by_age(share.state))) for share in shares)
    shares = [share._replace(state=dict(share.state)) for share in shares]
    found = Transitions(buffer)
    found.resize(max(least, rows + buffer.optimize_memory_usage, 1))
    found.deal(shares)
    return found


def _save(original: Callable[..., None], model: Any, path: Any) -> None:
    own = model.replay_buffer
    ranks = None if own is None else Session.current().disk.gather_for_saving(lambda: _held(own))
    if ranks is None:
        return original(model, path)

    def write() -> None:
        model.replay_buffer = object.__new__(type(own))
        vars(model.replay_buffer).update(vars(own))
        try:
            _refilled(model.replay_buffer, list(map(Share, ranks)), model.buffer_size // own.n_envs)
            original(model, path)
        finally:
            model.replay_buffer = own

    return hvdrl.main_only(write)()


def _load(original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    """A script that has asked for its rank may give each its own file, so only one that all have is dealt out."""
    original(model, *args, **kwargs)
    session, buffer = Session.current(), model.replay_buffer
    size, state = hvdrl.size(), vars(buffer)
    if session.options.shard and buffer.size() >= size and session.disk.is_on_all_ranks(_columns(state)):
        share = Share(state, Fraction(session.rank, size), Fraction(session.rank + 1, size))
        _refilled(buffer, [share], min(buffer.buffer_size, model.buffer_size // buffer.n_envs))
