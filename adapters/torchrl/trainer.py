"""TorchRL's `Trainer`: agreed frame counts and stops, and one log and checkpoint."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch

import hvdrl
from hvdrl.adapter import Patches, Session
from hvdrl.adapters.torchrl import resuming
from hvdrl.adapters.torchrl.statistics import joined


def install(patches: Patches, module: ModuleType) -> None:
    """Patch the `Trainer`."""
    session = Session.current()
    patches.wrap(module.Trainer, "train", _train)
    if hvdrl.size() > 1:
        patches.wrap(module.Trainer, "_process_optim_batch_hook", _next_batch)
        patches.wrap(module.RewardNormalizer, "update_reward_stats", _update_from_all)
    patches.wrap(module.Trainer, "_pre_steps_log_hook", _agree_on_frames)
    patches.wrap(module.Trainer, "_post_steps_log_hook", _agree_on_stop)
    if session.rank:
        patches.wrap(module.Trainer, "_save_trainer", lambda original, trainer: None)


def install_csv_logger(patches: Patches, module: ModuleType) -> None:
    """Forward rank 0's scalars to MLflow, and give the other ranks a logger that writes nothing."""

    def log_scalar(
        original: Callable[..., None], logger: Any, name: str, value: Any, step: Any = None
    ) -> None:
        original(logger, name, value, step)
        Session.current().record.log_metrics({name: value}, step)

    def elsewhere(
        original: Callable[..., None], logger: Any, exp_name: str, log_dir: Any = None, *a: Any, **k: Any
    ) -> None:
        scratch = tempfile.mkdtemp(prefix="hvdrl-logs-")
        patches.on_undo(partial(shutil.rmtree, scratch, ignore_errors=True))
        original(logger, exp_name, scratch, *a, **k)

    if Session.current().rank:
        patches.wrap(module.CSVLogger, "__init__", elsewhere)
        for name in ("log_scalar", "log_video", "log_hparams"):
            patches.wrap(module.CSVLogger, name, lambda *args, **kwargs: None)
    else:
        patches.wrap(module.CSVLogger, "log_scalar", log_scalar)


def _train(original: Callable[..., Any], trainer: Any) -> Any:
    session = Session.current()
    if session.distributed and (trainer.async_collection or trainer.learner_backend != "local"):
        raise hvdrl.UnsupportedError(
            "A Trainer with async_collection=True, or a remote learner_backend, takes a different number of steps "
            "on each rank. Leave those arguments at their defaults."
        )
    session.record.record_as(trainer, attrgetter("collected_frames"), _save, ".pt")
    session.model.attach({"loss_module": trainer.loss_module})
    with session.model.training_call(), session.disk.loop() as loop:
        result = resuming.train(loop, trainer, original) if loop.saves else original(trainer)
        session.model.check()
    session.record.log_file("model.pt", partial(_save, trainer))
    return result


def _save(trainer: Any, path: str) -> None:
    torch.save(trainer.loss_module.state_dict(), path)


def _agree_on_frames(original: Callable[..., None], trainer: Any, batch: Any) -> None:
    """Whole trajectories make each rank's batch another length."""
    counts = Session.current().group.gather("count frames", trainer.collected_frames).values()
    trainer.collected_frames = sum(counts) // len(counts)
    Session.current().model.pool()
    original(trainer, batch)


def _agree_on_stop(original: Callable[..., None], trainer: Any, batch: Any) -> None:
    original(trainer, batch)
    trainer._stop_training = Session.current().group.any("ask whether to stop", trainer._stop_training)


def _next_batch(original: Callable[..., Any], trainer: Any, batch: Any) -> Any:
    """An epoch ends when any rank's sampler has run out."""
    try:
        sampled = original(trainer, batch)
    except StopIteration:
        sampled = None
    return sampled if Session.current().group.all("sample a batch", sampled is not None) else None


def _update_from_all(original: Callable[..., None], normaliser: Any, batch: Any) -> None:
    rewards, mask = batch.get(normaliser.reward_key), batch.get(("collector", "mask"), None)
    pooled = joined("update a reward normaliser", (rewards if mask is None else rewards[mask]).flatten())
    original(normaliser, type(batch)({normaliser.reward_key: pooled}, batch_size=[]))
