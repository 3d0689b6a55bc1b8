"""The functions that seed Python, NumPy, torch and Gymnasium, or that make a generator."""

import random
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from hvdrl.base.patches import Patches
from hvdrl.data.seeds import Seeds
from hvdrl.report.provenance import Provenance


def install(patches: Patches, seeds: Seeds) -> None:
    """Pass each seed through `seeds`."""
    inside = False

    def seed_with(keyword: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:  # Such as torch.manual_seed calling torch.cuda.manual_seed_all.
            return original(*args, **kwargs)
        seed, inside = args[0] if args else kwargs.pop(keyword, None), True
        try:
            result = original(seeds.for_rank(seed), *args[1:], **kwargs)
        finally:
            inside = False
        seeds.note_generator(result[0] if isinstance(result, tuple) else result, seed)
        return result

    def new_generator(original: Callable[..., None], generator: random.Random, x: Any = None) -> None:
        # An unseeded one is left alone: `tempfile` names its files from one.
        original(generator, x if x is None else seeds.for_rank(x))

    def reset_async(original: Callable[..., Any], envs: Any, seed: Any = None, *a: Any, **k: Any) -> Any:
        return original(envs, seeds.for_workers(envs, seed), *a, **k)

    def patch_vector_env(module: ModuleType) -> None:
        seeds.vector_env_types.append(module.AsyncVectorEnv)
        patches.wrap(module.AsyncVectorEnv, "reset_async", reset_async)

    def patch_seeding(module: ModuleType) -> None:
        patches.wrap_everywhere(module, "np_random", partial(seed_with, "seed"))

    for module, name, keyword in [
        (random, "seed", "a"),
        (np.random, "seed", "seed"),
        (np.random, "default_rng", "seed"),
        (torch.random, "manual_seed", "seed"),
        (torch, "manual_seed", "seed"),  # torch's compiler puts a wrapper of its own on this one.
        (torch.cuda.random, "manual_seed", "seed"),
        (torch.cuda.random, "manual_seed_all", "seed"),
    ]:
        patches.wrap_everywhere(module, name, partial(seed_with, keyword))
    patches.wrap(random.Random, "__init__", new_generator)
    for library in ("gymnasium", "gym"):
        patches.when_imported(f"{library}.utils.seeding", patch_seeding)
        patches.when_imported(f"{library}.vector.async_vector_env", patch_vector_env)


def record(patches: Patches, provenance: Provenance) -> None:
    """Note the seeds that cannot be read back from their libraries."""

    def seed(name: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        provenance.note_seed(name, next(iter([*args, *kwargs.values()]), None))

    for name, module in [("python", random), ("numpy", np.random)]:
        patches.wrap_everywhere(module, "seed", partial(seed, name))
