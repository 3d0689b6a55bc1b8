"""Replay buffers: in checkpoints, on another number of ranks, and in the library's own files."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from tianshou.data import Batch, ReplayBuffer
from tianshou.data.batch import create_value

import hvdrl
from hvdrl.adapter import Patches, Pickled, Replay, Session, Share

_in_use: dict[Any, int] = {}


def install(patches: Patches) -> None:
    """A saved buffer has all ranks' transitions."""
    Session.current().disk.know_replay(ReplayBuffer, Transitions)
    if hvdrl.size() > 1:
        patches.wrap(ReplayBuffer, "save_hdf5", _save)


class Transitions(Pickled, Replay):
    """A buffer has a part for each environment. Dealing fills them evenly, with unbroken runs of steps."""

    def __init__(self, buffer: Any) -> None:
        Pickled.__init__(self, lambda: vars(buffer), self._put_back, ("tianshou.data",))
        Replay.__init__(self, buffer)

    def _put_back(self, state: Mapping[str, Any]) -> None:
        vars(self.owner).update(state)
        if hasattr(self.owner, "buffers") and len(self.owner._meta.get_keys()):
            self.owner._set_batch_for_children()

    def deal(self, shares: Sequence[Share]) -> int:
        buffer, states = self.owner, [share.state["state"] for share in shares]
        buffer.reset()
        if not (filled := [state["_meta"] for state in states if len(state["_meta"].get_keys())]):
            return 0
        buffer.set_batch(create_value(filled[0][0], buffer.maxsize, stack=True))
        if hasattr(buffer, "init_weight"):
            buffer.weight[np.arange(buffer.maxsize)] = 0.0
        runs = [
            np.stack([np.full(len(rows), source), rows], 1)
            for held in zip(*map(_parts, states), strict=True)
            for source, (share, part) in enumerate(zip(shares, held, strict=True))
            for rows in [share.of(_by_age(*part))]
        ]
        parts = _parts(vars(buffer))[: _in_use.get(buffer)]
        kept = self.newest(runs, len(parts) * min(part["maxsize"] for _, part in parts))
        for number, own in enumerate(_evenly(kept, len(parts))):
            self._fill(number, [states[run[0, 0]]["_meta"][run[:, 1]] for run in own])
        return sum(map(len, runs)) - sum(map(len, kept))

    def _fill(self, number: int, runs: list[Batch]) -> None:
        buffer, (offset, part) = self.owner, _parts(vars(self.owner))[number]
        end = offset
        for run in runs:
            buffer._meta[end : end + len(run.done)] = run
            end += len(run.done)
            buffer.truncated[end - 1] |= not buffer.done[end - 1]
            buffer.done[end - 1] = True
        size, last = end - offset, max(end - 1, offset)
        part.update(_size=size, _insertion_idx=size % part["maxsize"], last_index=np.array([last - offset]))
        part["_ep_start_idx"] = part["_insertion_idx"]
        if hasattr(buffer, "buffers"):
            buffer._lengths[number], buffer.last_index[number] = size, last
        if hasattr(buffer, "init_weight") and size:
            buffer.init_weight(np.arange(offset, end))

    def cut(self) -> None:
        buffer = self.owner
        if len(buffer):
            last = buffer.unfinished_index()
            buffer.done[last] = buffer.truncated[last] = True
        for _, part in _parts(vars(buffer)):
            part.update(_ep_return=0.0, _ep_len=0, _ep_start_idx=part["_insertion_idx"])


@contextmanager
def only_parts(buffer: Any, count: int) -> Iterator[None]:
    """Inside, only its first parts get new steps. What the others hold moves there, or it would never be replaced."""
    _in_use[buffer] = count
    try:
        if any(map(len, buffer.buffers[count:])):
            held = vars(buffer) | {"buffers": [SimpleNamespace(**vars(part)) for part in buffer.buffers]}
            Transitions(buffer).deal([Share({"state": held})])
        yield
    finally:
        del _in_use[buffer]


def _evenly(runs: list[np.ndarray], count: int) -> Iterator[list[np.ndarray]]:
    starts = np.cumsum([0, *map(len, runs)])
    for first, last in pairwise(np.arange(count + 1) * starts[-1] // count):
        cut = (
            run[max(first - start, 0) : max(last - start, 0)]
            for run, start in zip(runs, starts, strict=False)
        )
        yield list(filter(len, cut))


def _parts(state: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    """Where each starts, and its attributes."""
    if "buffers" not in state:
        return [(0, state)]
    return [
        (int(offset), vars(part)) for offset, part in zip(state["_offset"], state["buffers"], strict=True)
    ]


def _by_age(offset: int, part: Mapping[str, Any]) -> np.ndarray:
    return offset + np.roll(np.arange(part["_size"]), -part["_insertion_idx"])


def _with_room(buffer: Any, rows: int) -> Any:
    """An empty one like it, each of whose parts has room for that many."""
    found = object.__new__(type(buffer))
    vars(found).update(copy.deepcopy({**vars(buffer), "_meta": Batch(), "buffers": None}))
    del found.buffers
    count = len(_parts(vars(buffer)))
    found.maxsize, found._indices = rows * count, np.arange(rows * count)
    if hasattr(buffer, "buffers"):
        found.buffers = np.empty(count, object)
        for number, part in enumerate(buffer.buffers):
            found.buffers[number] = _with_room(part, rows)
        found._extend_offset = rows * np.arange(count + 1)
        found._offset = found._extend_offset[:-1].copy()
    if "weight" in vars(buffer):
        found.weight = type(buffer.weight)(found.maxsize)
    return found


def _save(original: Callable[..., None], buffer: Any, /, *args: Any, **kwargs: Any) -> None:
    session = Session.current()
    if not session.distributed or not len(buffer) or session.disk.is_on_all_ranks((buffer.obs, buffer.act)):
        return original(buffer, *args, **kwargs)
    if (ranks := session.disk.gather_for_saving(lambda: vars(buffer))) is None:
        return original(buffer, *args, **kwargs)

    def write() -> None:
        held = [part for state in ranks for _, part in _parts(state)]
        rows = max(held[0]["maxsize"], -(-sum(part["_size"] for part in held) // len(_parts(ranks[0]))))
        whole = Transitions(_with_room(buffer, rows))
        whole.deal([Share({"state": state}) for state in ranks])
        original(whole.owner, *args, **kwargs)

    return hvdrl.main_only(write)()
