"""Tells whether two ranks' loaders hold the same data."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.fingerprint import fingerprint


class Contents:
    """A dataset with code of its own may cache what it reads. So it is read again only if its length changes."""

    def __init__(self) -> None:
        self._first = WeakIdKeyDictionary()  # By dataset: its length and its fingerprint at its first pass.

    def of(self, loader: DataLoader[Any], at_a_pass: bool = False) -> tuple[int, ...]:
        """Numbers that are equal for loaders of the same samples."""
        subset = fingerprint(getattr(loader.sampler, "indices", None))
        return len(loader.sampler), subset, *self._of_dataset(loader.dataset, at_a_pass)  # type: ignore[arg-type]

    def _of_dataset(self, dataset: Any, at_a_pass: bool) -> list[int]:
        if isinstance(dataset, Subset):
            return [fingerprint(dataset.indices), *self._of_dataset(dataset.dataset, at_a_pass)]
        if isinstance(dataset, ConcatDataset):
            return [value for part in dataset.datasets for value in self._of_dataset(part, at_a_pass)]
        plain = type(dataset) is TensorDataset or isinstance(dataset, (list, np.ndarray, torch.Tensor))
        if plain or not hasattr(type(dataset), "__weakref__"):
            return [fingerprint(dataset)]
        length, found = self._first.get(dataset, (None, 0))
        if length != len(dataset):
            found = fingerprint(dataset)
            if at_a_pass:
                self._first[dataset] = len(dataset), found
        return [found]
