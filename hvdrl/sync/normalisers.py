"""Merges running means and variances, so that every rank's normaliser has seen every rank's samples."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdrl.host import cuda

_FIELDS = ("count", "mean", "var")


class Moments(NamedTuple):
    """The count, mean and variance of some samples."""

    samples: np.ndarray
    mean: np.ndarray
    var: np.ndarray

    def equals(self, other: "Moments") -> bool:
        """Whether all three fields are equal, counting NaN as equal to itself."""
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(self, other, strict=True))


def is_normaliser(thing: object) -> bool:
    """Whether it keeps `count`, `mean` and `var`, as the usual `RunningMeanStd` does."""
    try:
        fields = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return False
    if issubclass(type(thing), torch.nn.Module):
        fields = {**fields, **fields["_buffers"]}
    return all(
        isinstance(fields.get(name), (int, float, np.number, np.ndarray, torch.Tensor)) for name in _FIELDS
    )


def read(normaliser: object) -> Moments:
    """Its three fields, as float64 arrays."""
    values = (getattr(normaliser, name) for name in _FIELDS)
    plain = (
        value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value
        for value in values
    )
    return Moments(*(np.array(value, dtype=np.float64) for value in plain))


def write(normaliser: object, moments: Moments) -> None:
    """Each field keeps its type, unless that is a whole number that cannot hold a mean."""
    for name, value in zip(_FIELDS, moments, strict=True):
        old = getattr(normaliser, name)
        new: Any
        if isinstance(old, torch.Tensor):
            new = torch.as_tensor(value).to(old)
            if cuda.is_queued(old) and new.shape == old.shape:  # A CUDA graph may hold its address.
                with torch.inference_mode(old.is_inference()):
                    old.data.copy_(new)
                continue
        elif isinstance(old, (np.ndarray, np.floating)) and old.dtype.kind == "f":
            new = value.astype(old.dtype)[()]
        elif value.ndim == 0:
            new = (
                round(float(value))
                if name == "count" and isinstance(old, (int, np.integer))
                else float(value)
            )
        else:
            new = value
        setattr(normaliser, name, new)


def merge(base: Moments | None, ranks: Iterable[Moments]) -> Moments:
    """Add to `base`, on which the ranks last agreed, what each has seen since."""
    ranks = list(ranks)
    if all(ranks[0].equals(other) for other in ranks):
        return ranks[0]
    if base is None or any((own.samples < base.samples).any() for own in ranks):  # It was reset or replaced.
        base = Moments(np.zeros(()), ranks[0].mean, np.zeros(()))
    # Sums are taken about the base's mean, where they are small and do not cancel.
    again = len(ranks) - 1
    samples = np.asarray(sum(own.samples for own in ranks) - again * base.samples)
    first = sum(own.samples * (own.mean - base.mean) for own in ranks)
    second = sum(own.samples * (own.var + (own.mean - base.mean) ** 2) for own in ranks)
    divisor = np.where(samples > 0, samples, 1.0)
    shift = first / divisor
    var = np.maximum((second - again * base.samples * base.var) / divisor - shift**2, 0.0)
    return Moments(samples, np.asarray(base.mean + shift), np.asarray(var))
