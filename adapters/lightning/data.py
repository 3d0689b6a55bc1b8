"""A `Trainer`'s loaders are dealt out among the ranks, which all take as many batches."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from hvdrl import jobs
from hvdrl.comm import world
from hvdrl.plugins.patches import Patches


def install(patches: Patches, pl: ModuleType) -> None:
    connector = pl.trainer.connectors.data_connector._DataConnector
    patches.wrap(connector, "prepare_data", _prepare_apart)
    patches.wrap(connector, "_prepare_dataloader", _divide)
    patches.wrap(pl.loops.fit_loop, "_parse_num_batches", _fewest_batches)


def _prepare_apart(original: Callable[..., None], connector: Any) -> None:
    """One rank per host runs `prepare_data`. A random split in `setup` must still come out the same on all."""
    with jobs.drawing_alike_after(), jobs.alone():
        original(connector)


def _divide(original: Callable[..., Any], connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
    loader, job = original(connector, loader, shuffle, mode), jobs.require()
    if isinstance(loader, DataLoader) and job.loaders and job.together and mode != "predict":
        job.loaders.divide(loader, "training" if mode == "train" else "evaluation")
    return loader


def _fewest_batches(original: Callable[..., float], *args: Any) -> float:
    """Ranks that hold their own parts of the data may have a few batches more or less."""
    counts = list(world.group().gather("count the batches", original(*args)).values())
    if len(set(counts)) > 1:
        jobs.require().note(
            "shards", f"{min(counts)} to {max(counts)} batches, so each epoch has {min(counts)}"
        )
    return min(counts)
