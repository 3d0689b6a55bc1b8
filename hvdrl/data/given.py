"""Decides which of a script's seeds are left as they are: those that name a task, and those that differ by rank."""

from typing import Any

from xxhash import xxh3_64_intdigest

from hvdrl.base import asked
from hvdrl.base.frames import user_frames
from hvdrl.comm.group import Group
from hvdrl.data.streams import Stream

_REMEMBERED = 100_000


def site() -> int:
    """Stands for the running lines, and is the same on every rank."""
    return hash(tuple(frame.f_lineno or 0 for frame in user_frames()))


class GivenSeeds:
    """No collective may come with a seed, which one rank may give alone. So the ranks compare them afterwards."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.in_training: set[int] = set()
        self._differs: dict[int, bool] = {}  # By site.
        self._first: dict[int, str] = {}  # Likewise, the first seed since the ranks last compared.
        self._waiting: dict[
            int, tuple[Stream, int]
        ] = {}  # Streams that are left alone for now, with their sites.

    def is_repeated(self, seed: Any, started: list[Stream], owner: object) -> bool:
        """Whether this training has had it before, from the same lines or for the same owner."""
        kinds = [type(stream).__name__ for stream in started]
        keys = {xxh3_64_intdigest(repr((site(), kinds, seed)).encode())}  # The same in a resumed launch.
        keys |= set() if owner is None else {hash((id(owner), repr(seed)))}
        repeated = not keys.isdisjoint(self.in_training)
        if len(self.in_training) < _REMEMBERED:
            self.in_training |= keys
        return repeated

    def forget_training(self) -> None:
        self.in_training.clear()

    def differs(self, seed: Any, started: list[Stream]) -> bool:
        """Whether the other ranks give another. Until that is known, it may if the script knows its rank."""
        if (place := site()) in self._differs:
            return self._differs[place]
        self._first.setdefault(place, repr(seed))
        if asked.number and len(self._waiting) < _REMEMBERED:
            self._waiting |= {id(stream): (stream, place) for stream in started}
        return asked.number

    def compare(self) -> list[Stream]:
        """A collective. Returns the streams whose seeds were taken to differ, and do not."""
        first, waiting, self._first, self._waiting = self._first, self._waiting.values(), {}, {}
        ranks = self._group.gather("compare the seeds", first).values()
        for place in first:
            if all(place in found for found in ranks):
                self._differs[place] = len({found[place] for found in ranks}) > 1
        return [stream for stream, place in waiting if not self._differs.get(place, True)]
