"""What it takes to repeat a run: versions, seeds and a fingerprint of the data, as its params."""

import platform
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.versions import installed
from hvdrl.report.run import Run

_MOST_DATASETS = 8


class Provenance:
    """Collects those, and records them at the first step, once the run has its place."""

    def __init__(self, run: Run, enabled: bool) -> None:
        self.enabled = enabled
        self._run = run
        self._recorded = False
        self._seeds: dict[str, Any] = {}
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []
        self._data: dict[str, str] = {}

    def add_data(self, contents: Callable[[Any], Any], dataset: Any) -> None:
        if self.enabled and len(self._data) < _MOST_DATASETS:
            try:
                value = f"{fingerprint(contents(dataset)):08x}"
            except Exception as error:  # A dataset may be any object, and training does not need this.
                value = f"none ({type(error).__name__})"
            self._data[f"fingerprint_{len(self._data) + 1}" if self._data else "fingerprint"] = value
            if self._recorded:
                self._run.params({"data": self._data})

    def record(self) -> None:
        if self.enabled:
            for loader in (found for reference in self._loaders if (found := reference()) is not None):
                self.add_data(attrgetter("dataset"), loader)
            self._recorded = True
            seeds = {"torch": torch.initial_seed(), **self._seeds}
            self._run.params({"seed": seeds, "data": self._data, "version": _versions()})

    def note_seed(self, library: str, seed: Any) -> None:
        self._seeds[library] = seed

    def note_loader(self, loader: DataLoader[Any]) -> None:
        if not self._recorded:
            self._loaders.append(weakref.ref(loader))


def _versions() -> dict[str, str]:
    """The run's `packages.txt` has all the others."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    return found | {name: version for name in ("hvdrl", "horovod") if (version := installed(name))}
