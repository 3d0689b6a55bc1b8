"""Weights & Biases, on the ranks above 0."""

from collections.abc import Callable
from typing import Any

from hvdrl.base.patches import Patches


def silence(patches: Patches) -> None:
    """Give the script a run that records nothing."""

    def init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    patches.when_imported("wandb", lambda wandb: patches.wrap_everywhere(wandb, "init", init))
