"""An online buffer: in checkpoints, on another number of ranks, and in the library's own files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from d3rlpy.dataset import Episode, ReplayBuffer, dump

import hvdrl
from hvdrl.adapter import Patches, Replay, Session, Share, fingerprint


def install(patches: Patches) -> None:
    """A saved buffer has all ranks' episodes."""
    if hvdrl.size() > 1:
        patches.wrap(ReplayBuffer, "dump", _dump)


class Episodes(Replay):
    """Those that it held as the loop began are the script's to give again, and are saved as their numbers."""

    def __init__(self, buffer: Any) -> None:
        super().__init__(buffer)
        self._buffer = getattr(buffer, "primary_replay_buffer", buffer)
        self._given = [
            own for own in self._buffer.episodes if own is not self._buffer._writer._active_episode
        ]

    def state_dict(self) -> dict[str, Any]:
        store, given = self._buffer.buffer, {id(episode): place for place, episode in enumerate(self._given)}
        pairs = (
            store._transitions
            if hasattr(store, "_transitions")
            else map(store.__getitem__, range(len(store)))
        )
        places = {id(episode): place for place, episode in enumerate(store.episodes)}
        transitions = np.fromiter(((places[id(own)], index) for own, index in pairs), np.dtype((np.int32, 2)))
        return {
            "held": [given.get(id(episode), episode) for episode in store.episodes],
            "transitions": transitions,
            "given": len(given),
            "active": self._buffer._writer._active_episode,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "episodes" in state:  # Format 1.
            for episode in state["episodes"]:
                self._buffer.append_episode(Episode.deserialize(episode))
            return
        self._fill(self._pairs(state))
        self._buffer._writer._active_episode = state["active"]

    def deal(self, shares: Sequence[Share]) -> int:
        given = set(map(id, self._given))
        ranks = [self._pairs(share.state) for share in shares]
        first = [pair for pair in ranks[0] if id(pair[0]) in given]
        parts = [
            share.of([pair for pair in own if id(pair[0]) not in given])
            for share, own in zip(shares, ranks, strict=True)
        ]
        total = sum(map(len, parts))
        kept = self.newest(parts, getattr(self._buffer.buffer, "_limit", total))
        self._fill([*first, *(pair for part in kept for pair in part)])
        return total - sum(map(len, kept))

    def cut(self) -> None:
        self._buffer.clip_episode(False)

    def _pairs(self, state: Mapping[str, Any]) -> list[tuple[Any, int]]:
        if state["given"] != len(self._given):
            raise hvdrl.CheckpointError(
                f"The checkpoint is of a job whose buffer started with {state['given']} episodes, and this one's has "
                f"{len(self._given)}. Start with the same ones, or give this job its own checkpoint_dir."
            )
        episodes = [self._given[own] if isinstance(own, int) else own for own in state["held"]]
        return [(episodes[place], index) for place, index in state["transitions"].tolist()]

    def _fill(self, pairs: list[tuple[Any, int]]) -> None:
        store = self._buffer.buffer
        store._transitions.clear()
        store._episodes.clear()
        for episode, index in pairs:
            store.append(episode, index)


def _dump(original: Callable[..., Any], buffer: Any, f: Any) -> Any:
    """The episodes that several ranks have, such as a dataset's, are there once."""
    session, own = Session.current(), [episode.serialize() for episode in buffer.episodes]
    if not session.distributed or session.disk.is_on_all_ranks(own):
        return original(buffer, f)
    if (ranks := session.disk.gather_for_saving(lambda: own)) is None:
        return original(buffer, f)
    seen: set[Any] = set()
    episodes = []
    for found in ranks:
        marks = list(map(fingerprint, found))
        episodes += [episode for episode, mark in zip(found, marks, strict=True) if mark not in seen]
        seen.update(marks)
    if not ranks:  # The file is open already, so this rank's is its own.
        return original(buffer, f)
    dump(list(map(Episode.deserialize, episodes)), f)
    return None
