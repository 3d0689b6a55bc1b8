"""Rank 0's logger is the job's, and its log goes to MLflow too."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from stable_baselines3.common import logger

import hvdrl
from hvdrl.adapter import Patches, Session, as_number


def install(patches: Patches) -> None:
    """Forward rank 0's log, and silence the others'."""
    session = Session.current()
    if session.rank:
        patches.wrap_everywhere(logger, "configure", _silent_logger)
    else:
        patches.wrap(logger.Logger, "dump", _dump)
    if hvdrl.size() > 1:
        patches.when_imported("rl_zoo3.exp_manager", partial(_install_zoo, patches))


def _silent_logger(original: Any, folder: str | None = None, format_strings: Any = None) -> logger.Logger:
    if folder:  # Scripts count on it.
        os.makedirs(folder, exist_ok=True)
    return logger.Logger(folder or tempfile.gettempdir(), [])


def _dump(original: Callable[..., None], log: logger.Logger, step: int = 0) -> None:
    # What goes to TensorBoard reaches MLflow from there.
    board = any(isinstance(output, logger.TensorBoardOutputFormat) for output in log.output_formats)
    numbers = {
        name: value
        for name, value in log.name_to_value.items()
        if not isinstance(value, str)
        and as_number(value) is not None
        and (not board or "tensorboard" in (log.name_to_excluded.get(name) or ()))
    }
    Session.current().record.log_metrics(numbers, step)
    original(log, step)


def _install_zoo(patches: Patches, module: ModuleType) -> None:
    def choose_folder(original: Callable[..., None], manager: Any, /, *args: Any, **kwargs: Any) -> None:
        """The Zoo numbers a run's folder after those that exist, so a late rank would pick the next."""
        original(manager, *args, **kwargs)
        own = manager.save_path, manager.params_path
        manager.save_path, manager.params_path = Session.current().group.broadcast(
            "choose the Zoo's folder", own
        )

    patches.wrap(module.ExperimentManager, "__init__", choose_folder)
    if Session.current().rank:
        patches.wrap(module.ExperimentManager, "_save_config", lambda *arguments: None)
