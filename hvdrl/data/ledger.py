"""Every random stream that hvdrl knows, with the state that all ranks last had in common."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hvdrl.data import streams
from hvdrl.data.streams import Stream

States = Mapping[int, list[Any]]
"""By the name of a common state, since that tells which streams of two ranks belong together."""


_ALL_RANKS = 1 << 40  # In place of a rank's number, to derive a state that all share.


class _Waiting(NamedTuple):
    """A rank's own state, put aside while the ranks are together."""

    own: Any
    met_at: int
    """The name of the state that took its place."""


@dataclass
class _Entry:
    stream: Stream
    common: Any
    parted: bool = False
    """Whether it gives numbers of this rank's own now."""
    left_alone: bool = False
    spared_at: int | None = None
    """The name of the state to which rank 0 has moved it, so that no rank draws the common one's numbers."""
    waiting: _Waiting | None = None


class Ledger:
    """Moves streams between their common state and this rank's own."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._prune_at = 1024

    def __contains__(self, stream: Stream) -> bool:
        return id(stream) in self._entries

    def add(self, found: Iterable[Stream]) -> None:
        """Those that are new, in the state that they have now."""
        for stream in found:
            if stream not in self:
                self.seeded(stream, streams.state(stream))

    def seeded(self, stream: Stream, common: Any, parted: bool = False, left_alone: bool = False) -> None:
        """The script has given it a new start. One that is `left_alone` differs by rank already."""
        self._entries[id(stream)] = _Entry(stream, common, parted, left_alone)
        if len(self._entries) > self._prune_at:
            self._alive()

    def known(self) -> list[Stream]:
        return [entry.stream for entry in self._alive()]

    def part(self, rank: int, only: Iterable[Stream] | None = None) -> None:
        """Give each stream numbers of this rank's own. One that nothing has drawn from goes on where it was."""
        chosen = self._alive() if only is None else [self._entries[key] for key in {*map(id, only)}]
        for entry in chosen:
            entry.common = streams.state(entry.stream)
            if not self._resume(entry):
                entry.spared_at = None
                if rank and not entry.left_alone:
                    streams.fork(entry.stream, rank)
            entry.parted = True

    def take_in(self, found: Iterable[Stream], rank: int) -> None:
        """Streams that were left alone turn out to have the same seed on all ranks."""
        for entry in filter(None, map(self._entries.get, map(id, found))):
            if entry.left_alone and entry.parted and rank:
                streams.fork(entry.stream, rank)
            entry.left_alone = False

    def unused(self) -> set[int]:
        """On rank 0: the common states that nothing has drawn from since the ranks parted."""
        names = [(streams.name_of(e.common), streams.name_of(streams.state(e.stream))) for e in self._alive()]
        return {common for common, _ in names} - {common for common, now in names if now != common}

    def spare(self, names: set[int], rank: int) -> None:
        """Keep these states for the code after the training, which then draws the numbers of one process."""
        for entry in self._alive():
            if entry.parted and not entry.left_alone and streams.name_of(entry.common) in names:
                if rank == 0:
                    streams.fork(entry.stream, rank)
                entry.spared_at = streams.name_of(streams.state(entry.stream))

    def move_on(self) -> None:
        """Bring the ranks together without a word between them, at numbers that none of them has drawn."""
        for entry in self._alive():
            if entry.parted and not entry.left_alone:
                own = streams.state(entry.stream)
                streams.set_state(entry.stream, entry.common)
                if entry.spared_at is None:
                    streams.fork(entry.stream, _ALL_RANKS)
                    entry.common = streams.state(entry.stream)
                entry.parted, entry.waiting = False, _Waiting(own, streams.name_of(entry.common))

    def unite_globals(self) -> None:
        """All ranks take rank 0's global streams, so those no longer differ by the script's own seeds."""
        for entry in filter(None, map(self._entries.get, map(id, streams.global_streams()))):
            entry.left_alone = False

    def lead(self) -> States:
        """On rank 0: the states for the other ranks to `follow`."""
        self.unite_globals()
        for entry in self._alive():
            self._resume(entry)
            if entry.spared_at == streams.name_of(streams.state(entry.stream)):
                streams.set_state(entry.stream, entry.common)
            entry.parted, entry.spared_at = False, None
        return self.read()

    def read(self) -> States:
        """The state of each stream."""
        return {name: [streams.state(e.stream) for e in group] for name, group in self._named().items()}

    def follow(self, leaders: States) -> None:
        """Take rank 0's states, and put this rank's own aside."""
        self.unite_globals()
        for entry, state in self._matched(leaders):
            own, name = streams.state(entry.stream), streams.name_of(state)
            if entry.waiting and not entry.parted:
                idle = streams.name_of(own) == entry.waiting.met_at
                entry.waiting = _Waiting(entry.waiting.own, name) if idle else None
            elif entry.parted:
                entry.waiting = _Waiting(own, name)
            entry.parted, entry.spared_at = False, None
            streams.set_state(entry.stream, state)

    def borrow(self, leaders: States) -> list[tuple[Stream, Any]]:
        """Take rank 0's states. Returns this rank's own, for the caller to put back."""
        pairs = self._matched(leaders)
        own = [(entry.stream, streams.state(entry.stream)) for entry, _ in pairs]
        for entry, state in pairs:
            streams.set_state(entry.stream, state)
        return own

    def common(self, stream: Stream) -> Any:
        """The state that all ranks last had. That of an unknown stream is its own."""
        self.add([stream])
        return self._entries[id(stream)].common

    def advance(self, stream: Stream, common: Any) -> None:
        """All ranks have drawn from the common state alike."""
        self._entries[id(stream)].common = common

    @staticmethod
    def _resume(entry: _Entry) -> bool:
        """Returns whether the stream has numbers of this rank's own again."""
        waiting, entry.waiting = entry.waiting, None
        now = waiting and streams.name_of(streams.state(entry.stream))
        if waiting is None or now != waiting.met_at or now == streams.name_of(waiting.own):
            return False
        streams.set_state(entry.stream, waiting.own)
        return True

    def _matched(self, leaders: States) -> list[tuple[_Entry, Any]]:
        # From the newest on, since a rank may still hold older ones as garbage.
        return [
            pair
            for name, group in self._named().items()
            for pair in zip(reversed(group), reversed(leaders.get(name, [])), strict=False)
        ]

    def _named(self) -> dict[int, list[_Entry]]:
        places = {id(stream): -1 - place for place, stream in enumerate(streams.global_streams())}
        named = defaultdict(list)
        for entry in self._alive():
            named[places.get(id(entry.stream)) or streams.name_of(entry.common)].append(entry)
        return named

    def _alive(self) -> list[_Entry]:
        # Generators take no weak references. Two references are the entry's and the call's own.
        self._entries = {key: e for key, e in self._entries.items() if sys.getrefcount(e.stream) > 2}
        self._prune_at = max(1024, 2 * len(self._entries))
        return list(self._entries.values())
