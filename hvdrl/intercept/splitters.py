"""The functions that split data at random. They draw alike on every rank, also in the middle of a training."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from numpy.random.mtrand import RandomState

from hvdrl.base.patches import Patches
from hvdrl.intercept.seeds import Seeding


def install(patches: Patches, seeding: Seeding) -> None:
    """For torch's `random_split`, and all of scikit-learn's."""

    def random_split(original: Callable[..., Any], dataset: Any, lengths: Any, generator: Any = None) -> Any:
        generator = generator or torch.default_generator
        seeding.refresh()
        with seeding.seeds.alike(generator):
            return original(dataset, lengths, generator)

    def check_random_state(original: Callable[[Any], RandomState], seed: Any) -> RandomState:
        """Its caller draws later, so it gets a generator of its own."""
        stream = original(seed)
        seeding.refresh()
        if not seeding.seeds.apart or not (seed is None or seed is stream):
            return stream
        with seeding.seeds.alike(stream):
            copy = RandomState(0)
            copy.set_state(stream.get_state(legacy=False))
            stream.bytes(4)  # The next split is another.
        return copy

    def patch_scikit_learn(module: ModuleType) -> None:
        patches.wrap(module, "check_random_state", check_random_state)

    patches.wrap_everywhere(torch.utils.data.dataset, "random_split", random_split)
    patches.when_imported("sklearn.model_selection._split", patch_scikit_learn)
