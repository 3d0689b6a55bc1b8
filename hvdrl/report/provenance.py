"""What it takes to repeat a run: versions, seeds and a fingerprint of the data, as its params."""

import platform
import random
import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from hvdrl.fingerprint import fingerprint
from hvdrl.plugins.patches import Patches
from hvdrl.report.run import Run
from hvdrl.versions import installed

_MOST_DATASETS = 8


class Provenance:
    """It does nothing until `watch` is called, and records at the first step, once the run has its place."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._watching = self._recorded = False
        self._seeds: dict[str, Any] = {}
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []
        self._data: dict[str, str] = {}

    def watch(self, patches: Patches) -> None:
        self._watching = True
        for name, module in [("python", random), ("numpy", np.random)]:
            patches.wrap_everywhere(module, "seed", partial(self._note_seed, name))
        patches.wrap(DataLoader, "__init__", self._note_loader)

    def add_data(self, contents: Callable[[Any], Any], dataset: Any) -> None:
        if self._watching and len(self._data) < _MOST_DATASETS:
            try:
                value = f"{fingerprint(contents(dataset)):08x}"
            except Exception as error:  # A dataset may be any object, and training does not need this.
                value = f"none ({type(error).__name__})"
            self._data[f"fingerprint_{len(self._data) + 1}" if self._data else "fingerprint"] = value
            if self._recorded:
                self._run.params({"data": self._data})

    def record(self) -> None:
        if self._watching:
            for loader in (found for reference in self._loaders if (found := reference()) is not None):
                self.add_data(attrgetter("dataset"), loader)
            self._recorded = True
            seeds = {"torch": torch.initial_seed(), **self._seeds}
            self._run.params({"seed": seeds, "data": self._data, "version": _versions()})

    def _note_seed(self, name: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._seeds[name] = next(iter([*args, *kwargs.values()]), None)

    def _note_loader(
        self, original: Callable[..., None], loader: DataLoader[Any], /, *a: Any, **k: Any
    ) -> None:
        original(loader, *a, **k)
        if not self._recorded:
            self._loaders.append(weakref.ref(loader))


def _versions() -> dict[str, str]:
    """The run's `packages.txt` has all the others."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    return found | {name: version for name in ("hvdrl", "horovod") if (version := installed(name))}
