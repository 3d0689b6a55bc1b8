"""What holds for every d3rlpy algorithm: its device, how it is built, and its files."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import d3rlpy.base
from d3rlpy.algos import QLearningAlgoBase, TransformerAlgoBase
from d3rlpy.base import LearnableBase

import hvdrl
from hvdrl.adapter import Patches, Session

Algo: TypeAlias = LearnableBase[Any, Any]


def install(patches: Patches) -> None:
    """Give each algorithm the rank's device, and leave one copy of each file that it saves."""
    patches.wrap(LearnableBase, "__init__", _construct)
    if hvdrl.size() == 1:
        return
    patches.wrap(LearnableBase, "create_impl", _create_impl)
    patches.wrap(LearnableBase, "save", _save)
    patches.wrap(LearnableBase, "save_model", _save)
    patches.wrap(QLearningAlgoBase, "save_policy", _save)
    patches.wrap(TransformerAlgoBase, "save_policy", _save)
    patches.wrap(LearnableBase, "load_model", lambda original, algo, fname: original(algo, _readable(fname)))
    patches.wrap_everywhere(d3rlpy.base, "load_learnable", _load_learnable)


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
    with Session.current().building():
        original(algo, *args, **kwargs)


def _save(original: Callable[..., None], algo: Algo, fname: Any) -> None:
    original(algo, Session.current().path_for_writing(fname))


def _load_learnable(original: Callable[..., Algo], fname: Any, *args: Any, **kwargs: Any) -> Algo:
    return original(_readable(fname), *args, **kwargs)


def _readable(fname: Any) -> Any:
    return Session.current().path_for_reading(fname)
