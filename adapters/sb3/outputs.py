"""Rank 0's logger and files are the job's, and its log goes to MLflow too."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from stable_baselines3.common import logger, save_util
from stable_baselines3.common.vec_env import VecNormalize

import hvdrl
from hvdrl.adapter import Patches, Session, as_number


def install(patches: Patches) -> None:
    """Forward rank 0's log, silence the others', and leave one copy of each saved file."""
    session = Session.current()
    if session.rank:
        patches.wrap_everywhere(logger, "configure", _silent_logger)
    else:
        patches.wrap(logger.Logger, "dump", _dump)
    if hvdrl.size() > 1:
        patches.wrap_everywhere(save_util, "save_to_zip_file", partial(_save, ".zip"))
        patches.wrap_everywhere(save_util, "save_to_pkl", partial(_save, ".pkl"))
        patches.wrap_everywhere(save_util, "load_from_zip_file", partial(_load, ".zip"))
        patches.wrap_everywhere(save_util, "load_from_pkl", partial(_load, ".pkl"))
        patches.wrap(
            VecNormalize, "save", lambda save, env, save_path: save(env, session.path_for_writing(save_path))
        )
        patches.wrap(
            VecNormalize,
            "load",
            lambda load, load_path, venv: load(session.path_for_reading(load_path), venv),
        )
        patches.when_imported("rl_zoo3.exp_manager", partial(_install_zoo, patches))


def _silent_logger(original: Any, folder: str | None = None, format_strings: Any = None) -> logger.Logger:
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
    Session.current().log_metrics(numbers, step)
    original(log, step)


def _save(suffix: str, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(path, (str, os.PathLike)) and not Path(path).suffix:
        path = f"{path}{suffix}"
    original(Session.current().path_for_writing(path), *args, **kwargs)


def _load(suffix: str, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    for name in (path, f"{path}{suffix}") if isinstance(path, (str, os.PathLike)) else ():
        if (own := Session.current().path_for_reading(name)) is not name:
            return original(own, *args, **kwargs)
    return original(path, *args, **kwargs)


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
