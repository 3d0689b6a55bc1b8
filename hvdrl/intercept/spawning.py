"""What `multiprocessing` sends to a process that it spawns."""

import multiprocessing.spawn
from collections.abc import Callable
from typing import Any

from hvdrl.base.patches import Patches
from hvdrl.host.workers import OnArrival


def send_to_spawned(patches: Patches, name: str, make: Callable[[], OnArrival | None]) -> None:
    """Each process that is spawned from now on unpickles what `make` gives, before anything else."""

    def preparation(original: Callable[[str], dict[str, Any]], process: str) -> dict[str, Any]:
        return original(process) | {f"hvdrl.{name}": make()}

    patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation)
