"""Each rank's Ray stays on its host: no cluster, no dashboard, no usage reports, no look at the cloud."""

import site
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services

import hvdrl
from hvdrl.adapter import Patches


def install(patches: Patches) -> None:
    """Have `ray.init` start a Ray that stays on this host."""
    # As a cluster's node, Ray finds its address by way of a public DNS server.
    patches.set_variables({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"})
    patches.replace(ray_constants, "ENABLE_RAY_CLUSTER", False)
    patches.wrap(ray, "init", _init)
    patches.wrap(services, "start_api_server", partial(_start_api_server, patches))


def _init(original: Callable[..., Any], address: str | None = None, **kwargs: Any) -> Any:
    if address not in (None, "local"):
        raise hvdrl.UnsupportedError(
            f"ray.init(address={address!r}) would join a cluster, and in an hvdrl job each rank has a Ray of its "
            "own. Leave out the address, and give `hvdrl run` the hosts."
        )
    return original("local", **kwargs | {"include_dashboard": False})


def _start_api_server(patches: Patches, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """That process asks the clouds' metadata services, reports or not, unless its home holds this file."""
    home = tempfile.TemporaryDirectory(prefix="hvdrl-ray-")
    patches.on_undo(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    Path(home.name, ".ray").symlink_to(Path.home() / ".ray")  # Ray's access token.
    moved = Patches()
    moved.set_variables({"PYTHONUSERBASE": site.getuserbase(), "HOME": home.name})
    try:
        return original(*args, **kwargs)
    finally:
        moved.undo()
