"""TensorBoard's `SummaryWriter`: rank 0 writes, and its scalars go to MLflow too."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hvdrl.base.patches import Patches
from hvdrl.files import scope
from hvdrl.intercept import script_mlflow
from hvdrl.report.run import Run

_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


def forward_scalars(patches: Patches, run: Run) -> None:
    """Record each scalar in the run as well, unless MLflow's autologging does."""

    def forward(values: dict[str, Any], step: Any) -> None:
        if not script_mlflow.is_autologging():
            run.metrics(values, step, forwarded=True)

    def add_scalar(
        original: Callable[..., None],
        writer: Any,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        *a: Any,
        **k: Any,
    ) -> None:
        original(writer, tag, scalar_value, global_step, *a, **k)
        forward({tag: scalar_value}, global_step)

    def add_scalars(
        original: Callable[..., None],
        writer: Any,
        main_tag: str,
        tag_scalar_dict: Any,
        global_step: Any = None,
        *a: Any,
        **k: Any,
    ) -> None:
        original(writer, main_tag, tag_scalar_dict, global_step, *a, **k)
        forward({main_tag: tag_scalar_dict}, global_step)

    def install(module: ModuleType) -> None:
        patches.wrap(module.SummaryWriter, "add_scalar", add_scalar)
        patches.wrap(module.SummaryWriter, "add_scalars", add_scalars)

    for name in _MODULES:
        patches.when_imported(name, install)


def silence(patches: Patches) -> None:
    """Have every writer accept its calls and write no file."""

    def install(module: ModuleType) -> None:
        patches.wrap(module.SummaryWriter, "_get_file_writer", _no_file)
        for name in vars(module.SummaryWriter).copy():
            if name.startswith("add_"):
                patches.wrap(module.SummaryWriter, name, lambda *args, **kwargs: None)

    for name in _MODULES:
        patches.when_imported(name, install)


def _no_file(original: Callable[..., Any], writer: Any) -> "_NoFile":
    """Scripts count on the folder that a writer makes."""
    if "://" not in (folder := str(getattr(writer, "log_dir", None) or writer.logdir)):
        scope.silenced.add(os.path.abspath(folder))
        os.makedirs(folder, exist_ok=True)
    return _NoFile()


class _NoFile:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None
