"""Replay buffers, which a job deals out again when it resumes on another number of ranks."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdrl.base.objects import attributes


class Share(NamedTuple):
    """A part of one rank's buffer: its state, and from which fraction of its transitions to which."""

    state: Any
    start: Fraction = Fraction(0)
    end: Fraction = Fraction(1)

    def of(self, rows: Any) -> Any:
        """This part of the rows, which are in the order of their age."""
        return rows[int(self.start * len(rows)) : int(self.end * len(rows))]


class Replay:
    """Says how to save a library's replay buffer. Subclass it, and give it to `Loop.restore` among the `buffers`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        """The buffer."""

    def state_dict(self) -> dict[str, Any]:
        """All that it holds. Nothing need be copied."""
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put it back as it was."""
        raise NotImplementedError

    def deal(self, shares: Sequence[Share]) -> int:
        """Fill it with these parts of other ranks' buffers. Returns how many of the oldest transitions did not fit."""
        raise NotImplementedError

    def cut(self) -> None:
        """The episodes that were under way start anew, so nothing may be drawn across the gap."""

    @staticmethod
    def newest(parts: Sequence[Any], room: int) -> list[Any]:
        """Of each part as many of the last rows as fit in that room together."""
        total, kept, found = sum(map(len, parts)), 0, []
        for number, part in enumerate(parts):
            own = min(room, total) * sum(map(len, parts[: number + 1])) // max(total, 1) - kept
            found += [part[len(part) - own :]] * (own > 0)
            kept += own
        return found

    @staticmethod
    def newest_episodes(parts: Sequence[Sequence[Any]], room: int, length: Callable[[Any], int]) -> list[Any]:
        """The parts' episodes in one row, with the oldest first, and without those that exceed that many steps."""
        aged = [((place + 1) / len(part), own) for part in parts for place, own in enumerate(part)]
        episodes = [own for _, own in sorted(aged, key=lambda pair: pair[0])]
        fit = sum(total <= room for total in accumulate(map(length, reversed(episodes))))
        return episodes[len(episodes) - fit :]


def sources(rank: int, size: int, before: int) -> list[tuple[int, Fraction, Fraction]]:
    """The earlier ranks whose buffers this one gets a part of, each with that part. Few buffers are cut."""
    start, end = Fraction(rank * before, size), Fraction((rank + 1) * before, size)
    return [
        (old, max(start - old, Fraction(0)), min(end - old, Fraction(1)))
        for old in range(before)
        if old < end and start < old + 1
    ]


def holds_transitions(items: Sequence[Any]) -> bool:
    """Whether these are records with two observations, and not such things as frames or returns."""
    if not items or isinstance(first := items[0], (np.ndarray, torch.Tensor)):
        return False
    fields = (
        first.values() if isinstance(first, dict) else first if isinstance(first, (tuple, list)) else None
    )
    found = [value for _, value in attributes(first)] if fields is None else fields
    shapes = [tuple(value.shape) for value in found if isinstance(value, (np.ndarray, torch.Tensor))]
    return len(set(shapes)) < len(shapes)


def deal_queue(queue: deque[Any], shares: Sequence[Share]) -> int:
    """As `Replay.deal`, for a script's own deque of transitions."""
    parts = [share.of(share.state) for share in shares]
    total = sum(map(len, parts))
    queue.clear()
    for part in Replay.newest(parts, total if queue.maxlen is None else queue.maxlen):
        queue.extend(part)
    return total - len(queue)
