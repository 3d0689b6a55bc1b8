"""Replay buffers: in checkpoints, on another number of ranks, and in the library's own files."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tianshou.data import Batch, ReplayBuffer
from tianshou.data.batch import create_value

import hvdrl
from hvdrl.adapter import Patches, Pickled, Replay, Session, Share


def install(patches: Patches) -> None:
    """A saved buffer has all ranks' transitions."""
    Session.current().disk.know_replay(ReplayBuffer, Transitions)
    if hvdrl.size() > 1:
        patches.wrap(ReplayBuffer, "save_hdf5", _save)


class Transitions(Pickled, Replay):
    """A buffer has a part for each environment, and each is dealt out by itself."""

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
        dropped = 0
        for number, (offset, part) in enumerate(_parts(vars(buffer))):
            rows = [
                share.of(_by_age(*_parts(state)[number])) for share, state in zip(shares, states, strict=True)
            ]
            tagged = [np.stack([np.full(len(own), source), own], 1) for source, own in enumerate(rows)]
            end = offset
            for kept in self.newest(tagged, part["maxsize"]):
                buffer._meta[end : end + len(kept)] = states[kept[0, 0]]["_meta"][kept[:, 1]]
                end += len(kept)
                buffer.truncated[end - 1] |= not buffer.done[end - 1]
                buffer.done[end - 1] = True
            size, last = end - offset, max(end - 1, offset)
            part.update(
                _size=size, _insertion_idx=size % part["maxsize"], last_index=np.array([last - offset])
            )
            part["_ep_start_idx"] = part["_insertion_idx"]
            if hasattr(buffer, "buffers"):
                buffer._lengths[number], buffer.last_index[number] = size, last
            if hasattr(buffer, "init_weight") and size:
                buffer.init_weight(np.arange(offset, end))
            dropped += sum(map(len, rows)) - size
        return dropped

    def cut(self) -> None:
        buffer = self.owner
        if len(buffer):
            last = buffer.unfinished_index()
            buffer.done[last] = buffer.truncated[last] = True
        for _, part in _parts(vars(buffer)):
            part.update(_ep_return=0.0, _ep_len=0, _ep_start_idx=part["_insertion_idx"])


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
        parts = list(zip(*map(_parts, ranks), strict=True))
        rows = max(max(own[0][1]["maxsize"], sum(part["_size"] for _, part in own)) for own in parts)
        whole = Transitions(_with_room(buffer, rows))
        whole.deal([Share({"state": state}) for state in ranks])
        original(whole.owner, *args, **kwargs)

    return hvdrl.main_only(write)()
