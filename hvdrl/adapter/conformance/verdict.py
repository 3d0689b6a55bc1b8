"""Turns what the probes have seen into the list of broken promises."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hvdrl.files.scope import ASIDE

_LISTED = 8


class Record(NamedTuple):
    """What one process saw."""

    models: list[int]
    """After each step, a checksum of the optimizer's parameters and state."""
    inputs: list[int | None]
    """For each step, one of the first batch that a network with gradients was given."""
    written: list[str]
    """The files in the working directory that the process opened for writing."""
    files: list[str]
    """Those that were there in the end."""
    changed: list[str]
    """The library's functions that differ after the training."""
    left: list[str]
    """Functions of hvdrl or the adapter that are still installed anywhere."""
    warnings: list[str]
    runs: int
    """How many MLflow runs the store holds."""
    load_error: str


class Records(NamedTuple):
    """Those of the three runs."""

    ranks: list[Record]
    one: Record
    plain: Record


def broken_promises(records: Records) -> list[str]:
    """One line for each finding, which starts with the promise."""
    checks = {
        "one model": _one_model,
        "different data": _different_data,
        "one voice": _one_voice,
        "one process unchanged": _one_process,
        "every patch undone": _undone,
        "loads without hvdrl": _loads,
        "no warning": _no_warning,
    }
    return [f"  {promise}: {finding}" for promise, check in checks.items() for finding in check(records)]


def _one_model(records: Records) -> Iterator[str]:
    first, *others = records.ranks
    if len(first.models) < 2:
        yield f"train() took {len(first.models)} optimizer step(s), and the check needs two"
    for rank, other in enumerate(others, 1):
        if step := _first_difference(first.models, other.models):
            yield f"rank {rank} differs from rank 0 after step {step}"


def _different_data(records: Records) -> Iterator[str]:
    steps = [found for found in zip(*(r.inputs for r in records.ranks), strict=False) if None not in found]
    alike = sum(len(set(found)) < len(found) for found in steps)
    if not steps:
        yield "no torch.nn.Module with parameters was called with a tensor, so the batches cannot be compared"
    elif alike > len(steps) / 2:
        yield f"ranks had the same batch in {alike} of {len(steps)} steps"


def _one_voice(records: Records) -> Iterator[str]:
    writers = Counter(path for record in records.ranks for path in record.written)
    if shared := [path for path, count in writers.items() if count > 1]:
        yield f"several ranks wrote {_listing(shared)}"
    ours, plain = _folders(records.ranks[0]), _folders(records.plain)
    if extra := [name for name in ours if len(ours[name]) > max(1, len(plain[name]))]:
        yield f"the ranks left more folders than one process does for {_listing(extra)}"
    if records.ranks[0].runs != 1:
        yield f"MLflow has {records.ranks[0].runs} runs"


def _one_process(records: Records) -> Iterator[str]:
    if step := _first_difference(records.one.models, records.plain.models):
        yield f"the job differs from the plain script after step {step}. Is train() seeded throughout?"


def _undone(records: Records) -> Iterator[str]:
    jobs = [*records.ranks, records.one]
    names = {name for job in jobs for name in (*job.left, *set(job.changed) - set(records.plain.changed))}
    if names:
        yield f"{_listing(sorted(names))} stayed patched"


def _loads(records: Records) -> Iterator[str]:
    if records.plain.load_error:
        yield records.plain.load_error


def _no_warning(records: Records) -> Iterator[str]:
    yield from dict.fromkeys(text for job in (*records.ranks, records.one) for text in job.warnings)


def _folders(record: Record) -> dict[str, set[str]]:
    """The folders that hold each file. Names may hold a time, so their digits are ignored."""
    found = defaultdict(set)
    for path in (path for path in record.files if not path.startswith(ASIDE)):
        found[re.sub(r"\d+", "#", path)].add(path.rpartition("/")[0])
    return found


def _first_difference(first: list[int], second: list[int]) -> int:
    """The number of the step, or 0."""
    pairs = zip([*first, None], [*second, None], strict=False)
    return next((step for step, (a, b) in enumerate(pairs, 1) if a != b), 0)


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
