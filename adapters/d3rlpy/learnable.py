"""What holds for every d3rlpy algorithm: its device, and how it is built."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from d3rlpy.base import LearnableBase

import hvdrl
from hvdrl.adapter import Patches, Session

Algo: TypeAlias = LearnableBase[Any, Any]


def install(patches: Patches) -> None:
    """Give each algorithm the rank's device."""
    patches.wrap(LearnableBase, "__init__", _construct)
    if hvdrl.size() == 1:
        return
    patches.wrap(LearnableBase, "create_impl", _create_impl)


def require_supported(algo: Algo, given: Mapping[str, Any] = {}) -> None:
    """`given` are the arguments of `fit`, where d3rlpy 2.6 has `enable_ddp`."""
    if getattr(algo, "_enable_ddp", False) or given.get("enable_ddp"):
        raise hvdrl.UnsupportedError(
            "enable_ddp=True cannot be used in an hvdrl job, which averages the gradients itself. "
            "Remove that argument, and the call to d3rlpy.distributed.init_process_group()."
        )


def _construct(original: Callable[..., None], algo: Algo, /, *args: Any, **kwargs: Any) -> None:
    original(algo, *args, **kwargs)
    _pin(algo)
    require_supported(algo)


def _pin(algo: Algo) -> None:
    if algo._device in ("cuda", "cuda:0") and hvdrl.size() > 1:
        if hvdrl.device() == "cpu:0":
            raise hvdrl.SetupError(
                f"The algorithm asks for {algo._device}, but torch finds no GPU. Pass device=hvdrl.device(), "
                "which is this rank's GPU where there is one, or check the driver with `nvidia-smi`."
            )
        algo._device = hvdrl.device()


def _create_impl(original: Callable[..., None], algo: Algo, /, *args: Any, **kwargs: Any) -> None:
    """A script may build the networks, then split its dataset at random, and only then train."""
    _pin(algo)
    with Session.current().model.building():
        original(algo, *args, **kwargs)
