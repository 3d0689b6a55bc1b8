"""The ranks prepare a `Trainer`'s data alike, and all take as many batches."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from hvdrl.adapter import Patches, Session


def install(patches: Patches, pl: ModuleType) -> None:
    """Lightning has a hook for neither: `prepare_data` is the script's, and it counts the batches in private."""
    patches.wrap(pl.trainer.connectors.data_connector._DataConnector, "prepare_data", _prepare_apart)
    patches.wrap(pl.loops.fit_loop, "_parse_num_batches", _fewest_batches)


def _prepare_apart(original: Callable[..., None], connector: Any) -> None:
    """One rank per host runs `prepare_data`. A random split in `setup` must still come out the same on all."""
    with Session.current().alone():
        original(connector)


def _fewest_batches(original: Callable[..., float], *args: Any) -> float:
    """Ranks that hold their own parts of the data may have a few batches more or less."""
    counts = list(Session.current().group.gather("count the batches", original(*args)).values())
    if len(set(counts)) > 1:
        Session.current().note(
            "shards", f"{min(counts)} to {max(counts)} batches, so each epoch has {min(counts)}"
        )
    return min(counts)
