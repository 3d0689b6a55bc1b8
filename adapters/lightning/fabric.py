"""Fabric. Each rank is a `Fabric` of one device, and hvdrl averages the gradients as for any loop of one's own."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

import hvdrl
from hvdrl.adapter import Patches, Session


def install(patches: Patches, fabric: ModuleType) -> None:
    """Whatever the script asks for, Fabric starts no process and wraps no module in DDP."""
    patches.wrap(fabric.Fabric, "__init__", partial(_build, fabric))


def _build(fabric: ModuleType, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    given, strategies = call.arguments, fabric.strategies
    asked = given.get("strategy", "auto")
    if isinstance(asked, str):
        known = asked.lower().startswith(("auto", "ddp", "single_device"))
    else:
        known = type(asked) in (strategies.DDPStrategy, strategies.SingleDeviceStrategy)
    if not known:
        raise hvdrl.UnsupportedError(
            f"Fabric's strategy {asked if isinstance(asked, str) else type(asked).__name__} cannot be used in an "
            "hvdrl job, where each rank holds the whole model. Write Fabric(strategy='auto')."
        )
    environments, plugins = fabric.plugins.environments, given.get("plugins") or []
    plugins = [
        plugin
        for plugin in (plugins if isinstance(plugins, Iterable) else [plugins])
        if not isinstance(plugin, environments.ClusterEnvironment)
    ]
    given |= {"strategy": "auto", "devices": 1, "num_nodes": 1}
    given["plugins"] = [*plugins, environments.LightningEnvironment()]
    Session.current().record.note("Fabric", "each rank is a Fabric of one device, whose world_size is 1")
    original(*call.args, **call.kwargs)
