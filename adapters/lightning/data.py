"""The ranks prepare a `Trainer`'s data alike, and all take as many batches."""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from hvdrl.adapter import Patches, Session


def install(patches: Patches, pl: ModuleType) -> None:
    """Lightning has no hook for these: `prepare_data` is the script's, and it counts the batches in private."""
    patches.wrap(pl.trainer.connectors.data_connector._DataConnector, "prepare_data", _prepare_apart)
    patches.wrap(pl.loops.fit_loop, "_parse_num_batches", _fewest_batches)
    patches.wrap(pl.Trainer, "predict", partial(_predict, pl))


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


def _predict(pl: ModuleType, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A script for DDP joins the ranks' predictions itself, so each gets its share. Any other expects them all."""
    writers = [found for found in trainer.callbacks if isinstance(found, pl.callbacks.BasePredictionWriter)]
    for_ddp = getattr(trainer.strategy, "written_for_ddp", None)
    if for_ddp is None or not (for_ddp or any(map(_knows_of_ranks, writers))):
        return original(trainer, *args, **kwargs)
    Session.current().note("shards", "each rank predicts its share, since the script is written for DDP")
    trainer._accelerator_connector.use_distributed_sampler = True
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer._accelerator_connector.use_distributed_sampler = False


def _knows_of_ranks(writer: Any) -> bool:
    methods = (getattr(writer, name) for name in ("write_on_batch_end", "write_on_epoch_end"))
    names = {name for method in methods for name in inspect.unwrap(method).__code__.co_names}
    return bool(names & {"global_rank", "local_rank", "all_gather"})
