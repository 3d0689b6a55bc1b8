"""The ranks that act together, and the group of one that stands in when there are no others."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Group:
    """The collectives of the ranks that act together. This class itself is a group of one process.

    `what` says in words what a call is for, as in "agree on the batch"; ranks whose words differ raise. A call
    with `everyone=False` goes on without the ranks that have finished, and one with `True` raises.
    """

    rank = 0
    size = 1
    seconds_waiting = 0.0
    seconds_summing = 0.0
    _source: int | None = None

    def __init__(self) -> None:
        self.active = [0]
        """The ranks that took part in the latest call."""

    @property
    def leader(self) -> int:
        """The source of broadcasts: rank 0, or the lowest that has not finished."""
        return self.active[0] if self._source is None else self._source

    @property
    def leads(self) -> bool:
        """Whether that is this rank."""
        return self.rank == self.leader

    @contextmanager
    def led_by(self, rank: int) -> Iterator[None]:
        """Inside, that active rank is the leader."""
        self._source = rank
        try:
            yield
        finally:
            self._source = None

    @property
    def position(self) -> int:
        """This rank's place among the active ones."""
        return self.active.index(self.rank)

    def any(self, what: str, flag: object, everyone: bool = False) -> bool:
        """Whether the flag is true on any rank."""
        return bool(flag)

    def all(self, what: str, flag: object, everyone: bool = False) -> bool:
        """Whether the flag is true on every rank."""
        return not self.any(what, not flag, everyone)

    def agree(self, what: str, value: Hashable) -> bool:
        """Whether every rank has this value."""
        return len(set(self.gather(what, value).values())) == 1

    def gather(self, what: str, value: T, everyone: bool = False) -> dict[int, T]:
        """Each rank's value, by rank."""
        return {0: value}

    def broadcast(self, what: str, value: Any, everyone: bool = False) -> Any:
        """The leader's value. `leads` is up to date only after another call, so gather first."""
        return value
