"""The gradient noise scale of McCandlish et al., "An empirical model of large-batch training".

A rank's gradient has a squared length of signal + noise, and the mean of N has signal + noise / N. The scale is
noise / signal. It is in units of a rank's batch, and so says how many ranks a step can use.
"""

import math
import posixpath
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hvdrl.comm.group import Group
from hvdrl.sync.flat import FlatGradients

_KEPT = 2048  # Measurements between two checks.
_FEWEST = 8
_TINY = 16  # Weights. A temperature's noise says nothing about the networks'.


@dataclass
class Estimate:
    """Of the signal's share in a rank's gradient. Each measurement is relative to those around it."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, shares: np.ndarray) -> None:
        self.count += len(shares)
        self.total += float(shares.sum())
        self.squares += float(np.square(shares).sum())

    @property
    def is_bound(self) -> bool:
        """Whether the signal is too weak to be told from none, so that the scale is at least `scale`."""
        return self.total / self.count < self._margin

    @property
    def scale(self) -> float:
        share = self.total / self.count
        return max(0.0, 1 / (max(share, 0) + self._margin if self.is_bound else share) - 1)

    @property
    def _margin(self) -> float:
        """Two standard errors."""
        variance = self.squares / self.count - (self.total / self.count) ** 2
        return max(2 * math.sqrt(max(variance, 0) / self.count), 1e-6)


def is_measured(step: int) -> bool:
    """One step in eight, in an order that keeps time with no cycle of optimizers."""
    return (step * 0x9E3779B1 >> 16) % 8 == 0


def square(tensors: list[Tensor]) -> Tensor:
    """Their squared length. It stays on the device."""
    lengths = [length.to(tensors[0].device, torch.float32) for length in torch._foreach_norm(tensors)]
    return torch.stack(lengths).square().sum()


class Noise:
    """Collects both lengths at some steps, and pools them at each replica check."""

    def __init__(self, group: Group, names: Callable[[], Mapping[int, str]]) -> None:
        """`names` gives those of the parameters, by `id`."""
        self.overall: dict[str, Estimate] = defaultdict(Estimate)
        """For the whole job, by the name of what an optimizer trains."""
        self._group = group
        self._names = names
        self._seen: weakref.WeakKeyDictionary[FlatGradients, dict[int, tuple[Tensor, Tensor]]] = (
            weakref.WeakKeyDictionary()
        )

    def note(self, gradients: FlatGradients, step: int, own: Tensor, mean: Tensor) -> None:
        if len(seen := self._seen.setdefault(gradients, {})) < _KEPT:
            seen[step] = own, mean

    def pool(self) -> dict[str, float]:
        """A collective. The scales since the last call."""
        seen = dict(self._seen)
        self._seen.clear()
        own = {
            gradients.number: dict(zip(steps, _as_numbers(list(steps.values())), strict=True))
            for gradients, steps in seen.items()
        }
        ranks = list(self._group.gather("measure the gradients' noise", own).values())
        scales: dict[str, float] = {}
        names, taken = self._names() if seen else {}, set()
        for gradients, steps in seen.items() if len(ranks) > 1 else ():
            found = [rank.get(gradients.number, {}) for rank in ranks]
            common = [step for step in steps if all(step in each for each in found)]
            shares = _shares(np.array([[each[step] for each in found] for step in common]))
            if not len(shares) or sum(buffer.flat.numel() for buffer in gradients.buffers) <= _TINY:
                continue
            name = _owner(gradients, names)
            name = name if name not in taken else f"{name}_{gradients.number}"
            taken.add(name)
            self.overall[name].add(shares)
            if len(shares) >= _FEWEST:
                (recent := Estimate()).add(shares)
                scales[name] = recent.scale
        return scales

    def estimates(self) -> dict[str, Estimate]:
        """Those that rest on enough measurements."""
        return {name: found for name, found in self.overall.items() if found.count >= 2 * _FEWEST}


def _owner(gradients: FlatGradients, names: Mapping[int, str]) -> str:
    """The path of the module that holds all these parameters, if the script's variables give one."""
    paths = [names.get(id(param), "").rpartition(".")[0] for param in gradients.params() if param is not None]
    path = posixpath.commonpath([path.replace(".", "/") for path in paths] or [""]).replace("/", ".")
    return path if path and " " not in path else f"optimizer_{gradients.number}"


def _as_numbers(pairs: list[tuple[Tensor, Tensor]]) -> list[list[float]]:
    return (
        torch.stack([length.to(pairs[0][0].device) for pair in pairs for length in pair]).view(-1, 2).tolist()
    )


def _shares(lengths: np.ndarray) -> np.ndarray:
    """From an array by step and rank, of a rank's own squared length and the mean's."""
    if not lengths.size:
        return np.empty(0)
    ranks = lengths.shape[1]
    own, mean = lengths[np.isfinite(lengths).all((1, 2))].mean(1).T
    return (ranks * mean - own) / (ranks - 1) / own.mean() if own.any() else np.empty(0)
