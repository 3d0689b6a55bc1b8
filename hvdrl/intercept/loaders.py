"""torch's `DataLoader`: when one is built, when a pass starts, and where it gets its indices."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hvdrl.base.patches import Patches
from hvdrl.data.loaders import Loaders


def install(patches: Patches, loaders: Loaders) -> None:
    """Let `loaders` choose this rank's batches."""
    patches.wrap(
        DataLoader, "__iter__", lambda original, loader: loaders.iterate(loader, partial(original, loader))
    )
    patches.wrap(
        DataLoader, "_index_sampler", lambda original, loader: loaders.index_sampler(loader, original(loader))
    )


def on_build(patches: Patches, callback: Callable[[DataLoader[Any]], None]) -> None:
    """Call back with each new loader."""

    def build(original: Callable[..., None], loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        callback(loader)

    patches.wrap(DataLoader, "__init__", build)
