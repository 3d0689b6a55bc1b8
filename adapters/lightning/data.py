"""The ranks prepare a `Trainer`'s data alike, all take as many batches, and their metrics are those of all data."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from hvdrl.adapter import Patches, Session, user_frames


def install(patches: Patches, pl: ModuleType) -> None:
    """Lightning has no hook for these: `prepare_data` is the script's, and it counts the batches in private."""
    patches.wrap(pl.trainer.connectors.data_connector._DataConnector, "prepare_data", _prepare_apart)
    patches.wrap(pl.loops.fit_loop, "_parse_num_batches", _fewest_batches)
    patches.wrap(pl.Trainer, "predict", _predict)
    patches.wrap(pl.loops._EvaluationLoop, "on_run_end", _join_metrics)
    for kind in (pl.Trainer, pl.LightningModule):
        patches.wrap(kind, "global_rank", _tell_rank)
        patches.wrap(kind, "local_rank", _tell_rank)


def _prepare_apart(original: Callable[..., None], connector: Any) -> None:
    """One rank per host runs `prepare_data`. A random split in `setup` must still come out the same on all."""
    with Session.current().alone():
        original(connector)


def _fewest_batches(original: Callable[..., float], *args: Any) -> float:
    """Ranks that hold their own parts of the data may have a few batches more or less."""
    counts = list(Session.current().group.gather("count the batches", original(*args)).values())
    if len(set(counts)) > 1:
        Session.current().record.note(
            "shards", f"{min(counts)} to {max(counts)} batches, so each epoch has {min(counts)}"
        )
    return min(counts)


def _predict(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A script for DDP joins the ranks' predictions itself, so each gets its share. Any other expects them all."""
    if not getattr(trainer.strategy, "written_for_ddp", False) or trainer.strategy.divides_itself:
        return original(trainer, *args, **kwargs)
    Session.current().record.note(
        "shards", "each rank predicts its share, since the script is written for DDP"
    )
    trainer._accelerator_connector.use_distributed_sampler = True
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer._accelerator_connector.use_distributed_sampler = False


def _tell_rank(original: Callable[..., int], owner: Any) -> int:
    if not str(next(user_frames()).f_globals.get("__name__")).startswith(("lightning", "pytorch_lightning")):
        Session.current().disk.note_rank_known()
    return original(owner)


def _join_metrics(original: Callable[..., Any], loop: Any) -> Any:
    """Where each rank has evaluated a share, what it has logged without `sync_dist` becomes the figure of all."""
    if getattr(loop.trainer.strategy, "written_for_ddp", False):
        logged = {
            key: found
            for key, found in loop._results.valid_items()
            if found.is_tensor
            and found.meta.on_epoch
            and not (found.meta.sync.should or found.meta.sync.rank_zero_only)
        }
        own = {
            key: (found.value.cpu(), int(getattr(found, "cumulated_batch_size", 0)))
            for key, found in logged.items()
        }
        ranks = Session.current().group.gather("join the metrics", own).values()
        for key, found in logged.items():
            values, counts = zip(*(rank[key] for rank in ranks if key in rank), strict=True)
            join = torch.sum if found.meta.is_mean_reduction else found.meta.reduce_fx
            found.value, found._computed = join(torch.stack(values)).to(found.value.device), None
            if found.meta.is_mean_reduction:
                found.cumulated_batch_size.fill_(sum(counts))
    return original(loop)
