"""What holds in a sweep's trial from before its job opens until the process exits: its files, and its seed."""

import os
import random
from collections.abc import Callable
from functools import partial
from numbers import Integral
from types import ModuleType
from typing import Any

from hvdrl.base.patches import Patches
from hvdrl.files.paths import Paths
from hvdrl.files.scope import Scope
from hvdrl.files.view import View
from hvdrl.host import trial as trials
from hvdrl.intercept import files


def enter(rank: int) -> None:
    """Outside a sweep it does nothing."""
    if (trial := trials.current()) is None:
        return
    if trial.gpus is not None and trials.has_gpus():
        trials.take_gpus(trial.gpus)
    patches, view = Patches(), View(None, Scope(), None)
    files.install(patches, view)
    files.swap(patches, os, "chdir", partial(_enter_folder, Paths(view)))
    if trial.seed is not None:
        _Seeds(trial.seed, rank).install(patches)


def _enter_folder(paths: Paths, original: Callable[[Any], None], path: Any) -> None:
    paths.call(path, "folder", original)


class _Seeds:
    """For a script that takes no seed. Each seed that it sets is mixed with the trial's, and so is chance."""

    def __init__(self, seed: int, rank: int) -> None:
        self._seed = seed
        self._chance = random.Random(f"{seed}/{rank}")

    def install(self, patches: Patches) -> None:
        import numpy as np
        import torch

        def mix_environments(module: ModuleType) -> None:
            patches.wrap_everywhere(module, "np_random", partial(self._mix, "seed"))

        seeders = [(random, "seed", "a"), (np.random, "seed", "seed"), (torch.random, "manual_seed", "seed")]
        for module, name, _ in seeders:
            getattr(module, name)(self._seed)
        for module, name, keyword in [*seeders, (np.random, "default_rng", "seed")]:
            patches.wrap_everywhere(module, name, partial(self._mix, keyword))
        for library in ("gymnasium", "gym"):
            patches.when_imported(f"{library}.utils.seeding", mix_environments)
        patches.replace(np.random.bit_generator, "randbits", self._chance.getrandbits)
        os.register_at_fork(
            after_in_parent=self._chance.random,
            after_in_child=lambda: self._chance.seed(self._chance.random()),
        )

    def _mix(self, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from hvdrl.data import streams

        if streams.given.active:
            return original(*args, **kwargs)
        seed = args[0] if args else kwargs.pop(keyword, None)
        if seed is None:
            seed = self._chance.getrandbits(31)
        elif self._seed and isinstance(seed, Integral):
            seed = streams.derive(seed, self._seed, 31) ^ 1  # Not what the rank of that number derives.
        return original(seed, *args[1:], **kwargs)
