"""Merges running means and variances, so that every rank's normaliser has seen every rank's samples."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdrl.base.fingerprint import is_freed
from hvdrl.host import cuda

FIRST: dict[str, Callable[[Any, Any], Any]] = {"mean": lambda held, n: held, "sum": lambda held, n: held / n}
"""The roles in which a field can hold the mean, and how that follows from the field and the count."""
SECOND: dict[str, Callable[[Any, Any, Any], Any]] = {
    "var": lambda held, n, mean: held,
    "m2": lambda held, n, mean: held / n,  # Welford's sum of squared deviations.
    "sumsq": lambda held, n, mean: held / n - mean**2,
    "meansq": lambda held, n, mean: held - mean**2,
    "std": lambda held, n, mean: held**2,
    "sample_var": lambda held, n, mean: held * (n - 1) / n,
}
"""The same for the variance."""

_USUAL = {
    "count": "count",
    "mean": "mean",
    "var": "var",
}  # Gymnasium's interface, which most libraries share.
_NUMBERS = (int, float, np.number, np.ndarray, torch.Tensor)
_learned: weakref.WeakKeyDictionary[type, list[Mapping[str, str]]] = weakref.WeakKeyDictionary()


class Moments(NamedTuple):
    """The count, mean and variance of some samples."""

    samples: np.ndarray
    mean: np.ndarray
    var: np.ndarray

    def equals(self, other: "Moments") -> bool:
        """Whether all three fields are equal, counting NaN as equal to itself."""
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(self, other, strict=True))


def is_normaliser(thing: object) -> bool:
    """Whether it is known to keep a count, a mean and a variance."""
    return bool(fields(thing))


def has_usual_names(thing: object) -> bool:
    """Whether those are `count`, `mean` and `var`. A checkpoint holds any other normaliser as the object it is."""
    return fields(thing) is _USUAL


def fields(thing: object) -> Mapping[str, str]:
    """The role of each of its fields, by name. Empty for anything but a normaliser."""
    held = _held(thing)
    for roles in (_USUAL, *_learned.get(type(thing), ())) if held else ():
        if all(issubclass(type(held.get(name)), _NUMBERS) for name in roles):
            return roles
    return {}


def remember(kind: type, roles: Mapping[str, str]) -> None:
    """From now on, the instances that have these fields are normalisers."""
    _learned.setdefault(kind, []).append(roles)


def numbers(thing: object) -> dict[str, Any]:
    """Its attributes, buffers and frozen parameters that hold real numbers."""
    return {name: value for name, value in _held(thing).items() if _is_number(value)}


def is_data(value: Any) -> bool:
    """Whether an argument could be samples."""
    while isinstance(value, (list, tuple)) and value:
        kinds = {(type(item), np.shape(item) if _is_number(item) else None) for item in value}
        value = value[0] if len(kinds) == 1 else None
    return _is_number(value)


def to_array(value: Any) -> np.ndarray:
    """A copy on the host."""
    if isinstance(value, (list, tuple)):
        return np.array(list(map(to_array, value)))
    if isinstance(value, torch.Tensor):
        value = value.detach().to("cpu", torch.promote_types(value.dtype, torch.float32), copy=True).numpy()
    return np.array(value)


def count_mark(normaliser: object) -> object:
    """Changes whenever the count does. It does not wait for a GPU."""
    count = getattr(normaliser, next(iter(fields(normaliser))))
    if isinstance(count, torch.Tensor) and cuda.is_queued(count):
        return id(count), 0 if count.is_inference() else count._version
    return count.tolist() if hasattr(count, "tolist") else count


def read(normaliser: object) -> Moments:
    """As float64 arrays."""
    roles = fields(normaliser)
    return moments(roles, {name: to_array(getattr(normaliser, name)) for name in roles})


def moments(roles: Mapping[str, str], held: Mapping[str, Any], xp: Any = np) -> Moments:
    """Of fields with these roles, whose first three are the count and the two moments. `xp` is NumPy or torch."""
    (count, _), (first, of_mean), (second, of_var) = list(roles.items())[:3]
    samples, first_value, second_value = (
        xp.asarray(held[name], dtype=xp.float64) for name in (count, first, second)
    )
    divisor = xp.where(samples > 0, samples, 1.0)
    mean = FIRST[of_mean](first_value, divisor)
    return Moments(samples, xp.asarray(mean), xp.asarray(SECOND[of_var](second_value, divisor, mean)))


def forms(found: Moments, xp: Any = np) -> dict[str, Any]:
    """What a field of each role would hold."""
    count, mean, var = found
    return {
        "count": count,
        "mean": mean,
        "sum": mean * count,
        "var": var,
        "m2": var * count,
        "sumsq": (var + mean**2) * count,
        "meansq": var + mean**2,
        "std": xp.sqrt(xp.where(var > 0, var, 0.0)),
        "sample_var": var * count / xp.where(count > 1, count - 1, 1.0),
    }


def write(normaliser: object, found: Moments, xp: Any = np) -> None:
    """Each field keeps its type, unless that is a whole number that cannot hold a mean."""
    roles = fields(normaliser)
    values = dict(zip(_USUAL, found, strict=True)) if roles is _USUAL else forms(found, xp)
    for name, role in roles.items():
        value = values[role]
        if role == "std":  # It often has a floor, which keeps a constant input from dividing by zero.
            old = getattr(normaliser, name)
            value = xp.where(value > 0, value, to_array(old) if xp is np else old)
        _assign(normaliser, name, xp.asarray(value), whole=role == "count")


def merge(base: Moments | None, ranks: Iterable[Moments]) -> Moments:
    """Add to `base`, on which the ranks last agreed, what each has seen since."""
    ranks = list(ranks)
    return merge_since([base] * len(ranks), ranks)


def merge_since(bases: Sequence[Moments | None], ranks: Sequence[Moments]) -> Moments:
    """The same with each rank's own base. One that has stood by has missed some merges."""
    if all(ranks[0].equals(other) for other in ranks):
        return ranks[0]
    known = [
        base for base, own in zip(bases, ranks, strict=True) if base and (own.samples >= base.samples).all()
    ]
    if len(known) < len(ranks):  # It was reset or replaced.
        known = [Moments(np.zeros(()), ranks[0].mean, np.zeros(()))] * len(ranks)
    latest, *repeated = sorted(known, key=lambda base: -base.samples.sum())
    # Sums are taken about that base's mean, where they are small and do not cancel.
    signed = [*((1, own) for own in ranks), *((-1, base) for base in repeated)]
    samples = np.asarray(sum(sign * part.samples for sign, part in signed))
    first = sum(sign * part.samples * (part.mean - latest.mean) for sign, part in signed)
    second = sum(sign * part.samples * (part.var + (part.mean - latest.mean) ** 2) for sign, part in signed)
    divisor = np.where(samples > 0, samples, 1.0)
    shift = first / divisor
    var = np.maximum(second / divisor - shift**2, 0.0)
    return Moments(samples, np.asarray(latest.mean + shift), np.asarray(var))


def _held(thing: object) -> Mapping[str, Any]:
    try:
        held = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    if issubclass(type(thing), torch.nn.Module):
        params = held.get("_parameters", {}).items()
        frozen = {name: param for name, param in params if param is not None and not param.requires_grad}
        return {**held, **held.get("_buffers", {}), **frozen}
    return held


def _is_number(value: Any) -> bool:
    kind = type(value)
    if kind in (torch.Tensor, torch.nn.Parameter):
        return value.layout == torch.strided and not (value.is_complex() or is_freed(value))
    if issubclass(kind, (np.ndarray, np.number)):
        return value.dtype.kind in "fiu"
    return kind in (int, float)


def _assign(normaliser: object, name: str, value: Any, whole: bool) -> None:
    old = getattr(normaliser, name)
    new: Any
    if isinstance(old, torch.Tensor):
        new = torch.as_tensor(value)
        new = (new if old.is_floating_point() else new.round()).to(old, copy=True)
        # A CUDA graph may hold its address.
        if (cuda.is_queued(old) or isinstance(old, torch.nn.Parameter)) and new.shape == old.shape:
            with torch.inference_mode(old.is_inference()):
                old.data.copy_(new)
            return
    elif isinstance(old, (np.ndarray, np.floating)) and old.dtype.kind == "f":
        new = value.astype(old.dtype)[()]
    elif value.ndim == 0:
        new = round(float(value)) if whole and isinstance(old, (int, np.integer)) else float(value)
    else:
        new = value
    setattr(normaliser, name, new)
