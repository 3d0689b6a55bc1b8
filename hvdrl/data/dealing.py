"""Which of a pass's batches a rank gets, and in which order."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any


def rotated(batches: list[Any], place: int, ranks: int) -> list[Any]:
    """All of them, from a start of this rank's own."""
    start = place * len(batches) // ranks
    return batches[start:] + batches[:start]


def span(count: int, place: int, parts: int) -> range:
    """The places of one part of so many things. The parts differ by one at most, and the first are the larger."""
    each, more = divmod(count, parts)
    return range(place * each + min(place, more), (place + 1) * each + min(place + 1, more))


def part(rows: list[Any], place: int, parts: int) -> list[Any]:
    """An unbroken one. Where the rows are too few, a part repeats one, since every rank has to step."""
    own = span(len(rows), place, parts)
    return rows[own.start : own.stop] or rows[-1:]


def shares(order: list[Any], size: int, drop_last: bool, place: int, ranks: int) -> list[list[Any]]:
    """Equally many batches for each rank, which step by step make up one process's batches of `ranks * size`."""
    steps = count_steps(len(order), size * ranks, drop_last)
    rows = order[: steps * size * ranks]
    # The last step is shared out evenly, together with the one before if it has too few rows.
    whole = max(0, steps - 1 - (0 < len(rows) % (size * ranks) < ranks)) * ranks
    last = steps * ranks - whole
    own = [rows[number * size : (number + 1) * size] for number in range(place, whole, ranks)]
    return own + [part(rows[whole * size :], number, last) for number in range(place, last, ranks)]


def interleaved(start: Callable[[], Iterator[Any]], place: int, ranks: int, short: bool) -> Iterator[Any]:
    """For a stream, whose length is unknown. Unless the pass is `short`, the other ranks' batches follow its end."""
    if short:
        batches = start()
        while turn := list(itertools.islice(batches, ranks)):
            yield turn[place % len(turn)]
        return
    for shift in range(ranks):
        yield from itertools.islice(start(), (place + shift) % ranks, None, ranks)


def count_steps(samples: int, size: int, drop_last: bool) -> int:
    """How many batches of that size the samples make."""
    return samples // size if drop_last else -(-samples // size)
