"""What it takes to repeat a run: versions, seeds and a fingerprint of the data, as its params."""

import platform
import weakref
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.versions import installed
from hvdrl.report.run import Run

_MOST_DATASETS = 8
_SETTINGS = ("betas", "eps", "momentum", "alpha", "weight_decay")


class Provenance:
    """Collects those, and records them at the first step, once the run has its place."""

    def __init__(self, run: Run, enabled: bool) -> None:
        self.enabled = enabled
        self._run = run
        self._recorded = False
        self._seeds: dict[str, Any] = {}
        self._loaders: deque[weakref.ref[DataLoader[Any]]] = deque(maxlen=_MOST_DATASETS)
        self._optimizers: deque[weakref.ref[Optimizer]] = deque(maxlen=_MOST_DATASETS)
        self._data: dict[str, str] = {}

    def add_data(self, contents: Callable[[Any], Any], dataset: Any) -> None:
        if self.enabled and len(self._data) < _MOST_DATASETS:
            try:
                value = f"{fingerprint(contents(dataset)):08x}"
            except Exception as error:  # A dataset may be any object, and training does not need this.
                value = f"none ({type(error).__name__})"
            if self._recorded:
                self._run.prepare()  # A new training starts its own list.
            if value in self._data.values():
                return
            self._data[f"fingerprint_{len(self._data) + 1}" if self._data else "fingerprint"] = value
            if self._recorded:
                self._run.params({"data": self._data})

    def record(self) -> None:
        if self.enabled:
            loaders, self._loaders = self._loaders, deque(maxlen=_MOST_DATASETS)
            for loader in (found for reference in loaders if (found := reference()) is not None):
                self.add_data(attrgetter("dataset"), loader)
            self._recorded = True
            seeds = {"torch": torch.initial_seed(), **self._seeds}
            self._run.params({"seed": seeds, "data": self._data, "version": _versions()})

    def begin_another(self) -> None:
        """For a later training, which has seeds and data of its own."""
        if self._recorded:
            self._data = {}
            self.record()

    def note_seed(self, library: str, seed: Any) -> None:
        if library != "torch":
            self._seeds[library] = seed
        self._run.sequence.hint()

    def note_loader(self, loader: DataLoader[Any]) -> None:
        self._loaders.append(weakref.ref(loader))

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))

    def record_optimizers(self) -> None:
        """Of a training that no adapter describes. Those that it builds later are left out."""
        found = [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]
        self._optimizers.clear()
        if self._run.training.model or any(
            name.startswith("optimizer") for name in self._run.training.params
        ):
            return
        for place, optimizer in enumerate(found):
            group = optimizer.param_groups[0]
            settings = {key: group[key] for key in _SETTINGS if key in group}
            settings["lr"] = float(group.get("initial_lr", optimizer.defaults.get("lr") or 0))
            name = f"optimizer_{place + 1}" if place else "optimizer"
            self._run.params({name: {"type": type(optimizer).__name__, **settings}})


def _versions() -> dict[str, str]:
    """The run's `packages.txt` has all the others."""
    found = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    return found | {name: version for name in ("hvdrl", "horovod") if (version := installed(name))}
