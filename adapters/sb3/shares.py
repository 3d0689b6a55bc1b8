"""`batch="split"`: a rank steps only its share of the environments. The others stand still until `learn` returns."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from hvdrl.adapter import Sooner

_TIMEOUT = "TimeLimit.truncated"
_ROWS = {
    "DummyVecEnv": "envs buf_obs buf_dones buf_rews buf_infos",
    "SubprocVecEnv": "remotes",
    "VecFrameStack": "",
    "StackedObservations": "stacked_obs",
    "VecNormalize": "returns old_obs old_reward",
    "VecMonitor": "episode_returns episode_lengths",
    **dict.fromkeys(["VecTransposeImage", "VecCheckNan", "VecExtractDictObs"], ""),
}
"""For each part of a vector environment that hvdrl knows: the attributes that have a row for each environment."""


def parts(envs: Any) -> Iterator[Any]:
    """A vector environment, those that it wraps, and their helpers."""
    yield envs
    own = vars(envs)
    helpers = own.get("sub_stacked_observations", {}).values()
    for inner in (own.get("venv"), own.get("stacked_obs"), *helpers):
        if hasattr(inner, "observation_space"):
            yield from parts(inner)


def why_whole(model: Any, ranks: int) -> str:
    """Why every rank has to step all of the model's environments. Empty if they can be divided."""
    if model.n_envs < ranks:
        return "the environments are too few"
    if not all(map(_is_known, parts(model.env))):
        return "a wrapper is unknown"
    buffer = getattr(model, "replay_buffer", None)
    if buffer is not None and (
        type(buffer) not in (ReplayBuffer, DictReplayBuffer) or buffer.optimize_memory_usage
    ):
        return "the replay buffer may read on from one row to the next"
    return ""


def keep(model: Any, rows: range, sooner: Sooner, stack: ExitStack) -> None:
    """Until the stack closes, the model and its environments have only these rows."""
    own = slice(rows.start, rows.stop)
    places = [(model, name) for name in ("_last_obs", "_last_original_obs", "_last_episode_starts")]
    for part in parts(model.env):
        if "num_envs" in vars(part):
            sooner.set(part, "num_envs", len(rows))
        names = *_ROWS[type(part).__name__].split(), "reset_infos", "_seeds", "_options"
        places += [(part, name) for name in names]
    for owner, name in places:
        if (whole := vars(owner).get(name)) is not None:
            stack.callback(_put_back, owner, name, whole, own)
            setattr(owner, name, _cut(whole, own))
    if hasattr(model.action_noise, "_noises"):
        sooner.set(model.action_noise, "_noises", model.action_noise._noises[own])


class Packing:
    """Fills a replay buffer's rows, which have a place for each of the script's environments, from those of a rank.

    A row that is not full yet repeats its transitions, and is written again. So each can be drawn at once.
    """

    def __init__(self, model: Any) -> None:
        self.open: tuple[int, list[Any]] | None = None
        """For such a row: the buffer's position after it, and the arguments of `add`."""
        self._model = model

    def add(self, original: Callable[..., None], buffer: Any, *given: Any, **named: Any) -> None:
        if buffer is not self._model.replay_buffer or named:
            return original(buffer, *given, **named)
        columns = [*given[:-1], [{_TIMEOUT: info.get(_TIMEOUT, False)} for info in given[-1]]]
        width = buffer.n_envs
        if self.open and self.open[0] == buffer.pos:
            columns = list(map(_joined, self.open[1], columns))
            buffer.pos = (buffer.pos - 1) % buffer.buffer_size
        count = len(columns[-1])
        for start in range(0, count, width):
            rows = np.resize(np.arange(start, min(start + width, count)), width)
            original(buffer, *(_cut(column, rows) for column in columns))
        rest = slice(count - count % width, count)
        self.open = (buffer.pos, [_cut(column, rest) for column in columns]) if count % width else None
        return None


def _is_known(part: Any) -> bool:
    return type(part).__name__ in _ROWS and type(part).__module__.startswith("stable_baselines3.")


def _cut(value: Any, rows: Any) -> Any:
    if isinstance(value, dict):
        return type(value)((key, _cut(item, rows)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value[rows].copy()
    return value[rows] if isinstance(rows, slice) else [value[row] for row in rows]


def _joined(*pieces: Any) -> Any:
    first = pieces[0]
    if isinstance(first, dict):
        return type(first)((key, _joined(*(piece[key] for piece in pieces))) for key in first)
    if isinstance(first, np.ndarray):
        return np.concatenate([piece for piece in pieces if len(piece)] or pieces)
    return type(first)(item for piece in pieces for item in piece)


def _put_back(owner: Any, name: str, whole: Any, rows: slice) -> None:
    before, after = _cut(whole, slice(rows.start)), _cut(whole, slice(rows.stop, None))
    setattr(owner, name, _joined(before, getattr(owner, name), after))
