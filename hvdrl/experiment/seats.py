"""Where a sweep's trials run: each seat takes one at a time."""

import os
from collections.abc import Mapping
from typing import NamedTuple


class Seat(NamedTuple):
    """Some GPUs or cores of one host."""

    host: str | None
    gpus: list[int] | None
    threads: int | None
    """For each rank. It is not known for another host."""


def seats(hosts: Mapping[str, int], gpus: int, ranks: int, per_gpu: int, most: int | None) -> list[Seat]:
    """A host's slots are its GPUs, if it has any. Without hosts or GPUs each rank gets a core, unless `most` is set."""
    cores = len(os.sched_getaffinity(0))
    if not hosts and not gpus:
        if per_gpu > 1:
            raise ValueError(
                "--per-gpu needs a GPU, and torch sees none. For trials at once on CPUs, use --jobs."
            )
        count = most or max(1, cores // ranks)
        return [Seat(None, None, max(1, cores // (count * ranks)))] * count
    slots: dict[str | None, int] = {**hosts} if hosts else {None: gpus}  # type: ignore[dict-item]
    groups = [
        (first, host, list(range(first, first + ranks)))
        for host, count in slots.items()
        for first in range(0, count - ranks + 1, ranks)
    ]
    if not groups:
        raise ValueError(
            f"A trial runs on one host, and none has the {ranks} GPUs or slots that -np asks for."
        )
    chosen = (sorted(groups, key=lambda group: group[0]) * per_gpu)[:most]
    threads = None if hosts else max(1, cores // (len(chosen) * ranks))
    return [Seat(host, places, threads) for _, host, places in chosen]
