"""`torch.save`, `torch.load`, and the renaming of what was saved."""

import os
from collections.abc import Callable
from typing import Any

import torch

from hvdrl.base.patches import Patches
from hvdrl.report.files import Files


def install(patches: Patches, files: Files) -> None:
    """Let `files` choose the path that this rank really uses."""

    def save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, files.for_writing(f), *args, **kwargs)

    def load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(files.for_reading(f), *args, **kwargs)

    def rename(original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        files.rename(src, dst, lambda: original(src, dst, **kwargs))

    patches.wrap_everywhere(torch.serialization, "save", save)
    patches.wrap_everywhere(torch.serialization, "load", load)
    for name in ("replace", "rename"):
        patches.wrap(os, name, rename)
    patches.on_undo(files.close)
