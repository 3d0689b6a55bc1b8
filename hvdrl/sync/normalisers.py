"""Merges running means and variances, so that every rank's normaliser has seen every rank's samples."""

import functools
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdrl.host import cuda

UPDATES = ("update", "update_from_moments", "update_stats", "push", "observe", "add", "__call__")
"""The methods through which a normaliser that is no module may take samples."""

_USUAL = {"count": "count", "mean": "mean", "var": "var"}
_PREFIX = re.compile(r"^_*((running|current|moving|total|obs|observation|state|reward|return)s?_)*")
_ROLES = {
    name: role
    for role, names in {
        "count": "count counts cnt num_samples n_samples sample_count",
        "n": "n num",
        "mean": "mean mu avg M",
        "var": "var variance",
        "m2": "m2 M2 S mean_diff",  # Welford's sum of squared deviations.
        "std": "std stddev",
        "sum": "sum",
        "sumsq": "sumsq sum_sq sum_of_squares sum_squares",
    }.items()
    for name in names.split()
}
_SETS = re.compile(r"load|set|restore|init|copy|save|state|from_(?!moments)|^__(?!call)")
_NUMBERS = (int, float, np.number, np.ndarray, torch.Tensor)


class Moments(NamedTuple):
    """The count, mean and variance of some samples."""

    samples: np.ndarray
    mean: np.ndarray
    var: np.ndarray

    def equals(self, other: "Moments") -> bool:
        """Whether all three fields are equal, counting NaN as equal to itself."""
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(self, other, strict=True))


def is_normaliser(thing: object) -> bool:
    """Whether it keeps a count, a mean and a variance, under any of the names that are in use for those."""
    return bool(_fields(thing))


def has_usual_names(thing: object) -> bool:
    """Whether those are `count`, `mean` and `var`. A checkpoint holds any other normaliser as the object it is."""
    return _fields(thing) is _USUAL


def builds_normalisers(kind: type) -> bool:
    """Whether it takes samples, and its constructor mentions such fields."""
    members = type.__getattribute__(kind, "__dict__")
    if members.keys().isdisjoint(UPDATES[:-1]) or not inspect.isfunction(members.get("__init__")):
        return False
    return bool(_by_role(members["__init__"].__code__.co_names))


def updating_methods(kind: type) -> list[str]:
    """Those that the class defines and that may take samples, whatever their names."""
    return [
        name
        for name, member in vars(kind).items()
        if inspect.isfunction(member)
        and not _SETS.search(name)
        and (name in UPDATES or any(_role(used) in ("count", "n") for used in member.__code__.co_names))
    ]


def count_mark(normaliser: object) -> object:
    """Changes whenever the count does. It does not wait for a GPU."""
    count = getattr(normaliser, _fields(normaliser)["count"])
    if isinstance(count, torch.Tensor) and cuda.is_queued(count):
        return id(count), count._version
    return count.tolist() if hasattr(count, "tolist") else count


def read(normaliser: object) -> Moments:
    """As float64 arrays."""
    held = {role: _array(getattr(normaliser, name)) for role, name in _fields(normaliser).items()}
    count = held["count"]
    divisor = np.where(count > 0, count, 1.0)
    if "sumsq" in held:
        mean = held["sum"] / divisor
        return Moments(count, np.asarray(mean), np.asarray(held["sumsq"] / divisor - mean**2))
    var = held["m2"] / divisor if "m2" in held else held["var"] if "var" in held else held["std"] ** 2
    return Moments(count, held["mean"], np.asarray(var))


def write(normaliser: object, moments: Moments) -> None:
    """Each field keeps its type, unless that is a whole number that cannot hold a mean."""
    count, mean, var = moments
    values = {"count": count, "mean": mean, "var": var, "m2": var * count, "std": np.sqrt(np.maximum(var, 0))}
    values |= {"sum": mean * count, "sumsq": (var + mean**2) * count}
    fields = _fields(normaliser)
    if (
        "std" in fields
    ):  # One that is derived often has a floor, which keeps a constant input from dividing by zero.
        before = _array(getattr(normaliser, fields["std"]))
        values["std"] = np.where(values["std"] > 0, values["std"], before)
    for role, name in fields.items():
        _assign(normaliser, name, np.asarray(values[role]), whole=role == "count")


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


def _fields(thing: object) -> Mapping[str, str]:
    """Its attributes' names, by role. Empty for anything but a normaliser."""
    try:
        held = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    is_module = issubclass(type(thing), torch.nn.Module)
    if is_module:
        frozen = {
            name: p
            for name, p in held.get("_parameters", {}).items()
            if p is not None and not p.requires_grad
        }
        held = {**held, **held.get("_buffers", {}), **frozen}
    if all(isinstance(held.get(name), _NUMBERS) for name in _USUAL):
        return _USUAL
    if not (is_module or any(hasattr(type(thing), name) for name in UPDATES[:-1]) or callable(thing)):
        return {}
    return _by_role(tuple(name for name, value in held.items() if issubclass(type(value), _NUMBERS)))


def _role(name: object) -> str | None:
    return _ROLES.get(_PREFIX.sub("", str(name)).rstrip("_"))


@functools.lru_cache(maxsize=4096)
def _by_role(names: tuple[str, ...]) -> Mapping[str, str]:
    roles = [(role, name) for name in names if (role := _role(name))]
    found = dict(roles)
    if len(found) < len(roles):  # It keeps two sets of statistics, and nothing tells which count is whose.
        return {}
    # A bare `n` is as often a size.
    if (short := found.pop("n", None)) and found.keys() & {"m2", "sumsq"}:
        found.setdefault("count", short)
    complete = {"sum", "sumsq"} <= found.keys() or ("mean" in found and found.keys() & {"var", "m2", "std"})
    if not {"sum", "sumsq"} <= found.keys():
        found = {role: name for role, name in found.items() if role not in ("sum", "sumsq")}
    return found if complete and "count" in found else {}


def _array(value: Any) -> np.ndarray:
    return np.array(
        value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value, np.float64
    )


def _assign(normaliser: object, name: str, value: np.ndarray, whole: bool) -> None:
    old = getattr(normaliser, name)
    new: Any
    if isinstance(old, torch.Tensor):
        new = torch.as_tensor(value).to(old)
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
