"""Learns which of an object's numbers are a count and its moments, by checking a call against its samples."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations, product
from typing import Any

import numpy as np
import torch

from hvdrl.base.objects import attributes, is_users
from hvdrl.sync import normalisers, slots
from hvdrl.sync.normalisers import Moments
from hvdrl.sync.walk import MODULE_INTERNALS

Numbers = Mapping[str, np.ndarray]

_MOST_FIELDS, _MOST_NUMBERS = 16, 1 << 18
_SETTINGS = (str, bool, tuple, type(None), type, np.dtype, torch.dtype, torch.device)


def is_candidate(thing: Any) -> bool:
    """Whether it holds a few numbers, two of which could be a mean and a variance."""
    kind, held = type(thing), normalisers.numbers(thing)
    if not 3 <= len(held) <= _MOST_FIELDS or sum(map(slots.size, held.values())) > _MOST_NUMBERS:
        return False
    is_module = issubclass(kind, torch.nn.Module)
    if is_module and (
        kind.__module__.startswith("torch.") or any(p.requires_grad for p in thing.parameters())
    ):
        return False
    if not is_users(kind):  # Of a library's classes, only one that holds nothing else.
        rest = [
            value for name, value in attributes(thing) if name not in held and name not in MODULE_INTERNALS
        ]
        if not all(issubclass(type(value), _SETTINGS) for value in rest) or (
            is_module and [*thing.children()]
        ):
            return False
    shapes = Counter(np.shape(value) for value in held.values() if type(value) is not int or value in (0, 1))
    return max(shapes.values(), default=0) >= 2


def snapshot(thing: object) -> Numbers:
    """Copies of its numbers, each in its own precision."""
    return {name: normalisers.to_array(value) for name, value in normalisers.numbers(thing).items()}


def changed(before: Numbers, after: Numbers) -> list[str]:
    """The names of those that differ."""
    return [name for name in after if name in before and not np.array_equal(before[name], after[name])]


def learn(before: Numbers, after: Numbers, arguments: Sequence[Any]) -> dict[str, str] | None:
    """Each field's role, if there is exactly one way in which the call has added samples to a set of moments."""
    given = [normalisers.to_array(value).astype(float) for value in arguments if normalisers.is_data(value)]
    names = changed(before, after)
    with np.errstate(all="ignore"):
        fits = [roles for roles in _guesses(names, before, after) if _fits(roles, before, after, given)]
        if not fits:
            return None
        found = dict(fits[0])
        derived = normalisers.forms(normalisers.moments(found, after))
    for name, (role, value) in product(names, derived.items()):
        if name not in found and _is_near(value, after[name], 1e-3 * np.abs(value).max()):
            found[name] = role
    return found if all(roles.items() <= found.items() for roles in fits) else None


def _guesses(names: list[str], before: Numbers, after: Numbers) -> Iterator[dict[str, str]]:
    for count in names:
        added: Any = (
            np.unique(after[count] - before[count]) if after[count].shape == before[count].shape else []
        )
        if len(added) == 1 and 0.999 <= added[0] < 2**53 and abs(added[0] - round(added[0])) < 1e-3:
            for first, second in permutations([name for name in names if name != count], 2):
                if after[first].shape == after[second].shape:
                    for roles in product(normalisers.FIRST, normalisers.SECOND):
                        yield {count: "count", first: roles[0], second: roles[1]}


def _fits(roles: Mapping[str, str], before: Numbers, after: Numbers, given: list[np.ndarray]) -> bool:
    try:
        old, new = normalisers.moments(roles, before), normalisers.moments(roles, after)
        precision = max(np.finfo(np.result_type(after[name], np.float32)).eps for name in roles)
        for batch in _batches(old, new, given):
            expected = normalisers.merge(None, [old, batch])
            if all(
                _explains(*triple, precision) for triple in list(zip(old, expected, new, strict=True))[1:]
            ):
                return True
    except ValueError:  # The shapes do not go together.
        pass
    return False


def _batches(old: Moments, new: Moments, given: list[np.ndarray]) -> Iterator[Moments]:
    """What the call may have added: an argument's rows, the moments in two arguments, or any single sample."""
    added = new.samples - old.samples
    rows = round(float(added.flat[0]))
    for value in given:
        if value.size == rows * new.mean.size:
            batch = value.reshape(rows, *new.mean.shape)
            yield from (
                Moments(added, batch.mean(0), batch.var(0, ddof=ddof)) for ddof in range(min(rows, 2))
            )
    yield from (Moments(added, *pair) for pair in permutations(given, 2) if pair[0].size == new.mean.size)
    if rows == 1:
        yield Moments(added, new.samples * new.mean - old.samples * old.mean, np.zeros(()))


def _explains(old: np.ndarray, expected: np.ndarray, new: np.ndarray, precision: float) -> bool:
    """A change that rounding could hide explains nothing."""
    change, rounding = np.abs(expected - old).max(), 8 * precision * np.abs(new).max()
    return bool(change > 50 * rounding) and _is_near(expected, new, 0.002 * change + rounding)


def _is_near(value: np.ndarray, held: np.ndarray, tolerance: float) -> bool:
    return np.shape(value) == held.shape and bool(np.abs(value - held).max() <= tolerance)
