"""torch's `DataLoader`: when one is built, and where it gets its indices."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from hvdrl.base.patches import Patches
from hvdrl.data.loaders import Loaders


def install(patches: Patches, loaders: Loaders) -> None:
    """Let `loaders` deal each pass out among the ranks."""
    on_build(patches, loaders.note_built)
    patches.wrap(
        DataLoader, "_index_sampler", lambda original, loader: loaders.index_sampler(loader, original(loader))
    )


def on_build(patches: Patches, callback: Callable[[DataLoader[Any]], None]) -> None:
    """Call back with each new loader."""

    def build(original: Callable[..., None], loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        callback(loader)

    patches.wrap(DataLoader, "__init__", build)
