"""What a `Trainer` logs goes to the job's MLflow run, once."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from hvdrl.adapter import Patches, Session


def install(patches: Patches, pl: ModuleType) -> None:
    """Forward the metrics, and join the run of an `MLFlowLogger` if there is one."""
    connector = pl.trainer.connectors.logger_connector.logger_connector._LoggerConnector
    patches.wrap(connector, "log_metrics", partial(_log_metrics, pl))
    patches.wrap(pl.strategies.Strategy, "setup_environment", partial(_share_run, pl))


def _log_metrics(
    pl: ModuleType, original: Callable[..., None], connector: Any, metrics: Any, step: int | None = None
) -> None:
    trainer, work = connector.trainer, Session.current().work
    if work.splits and trainer.training and trainer.loggers:
        floats = {
            name: float(x) for name, x in metrics.items() if isinstance(x, float) or _is_float_tensor(x)
        }
        metrics = {**metrics, **work.averaged(floats)}
    original(connector, metrics, step)
    # MLflow's autologging, and these two loggers, reach the run by themselves.
    autologs = any(type(found).__module__.endswith("._lightning_autolog") for found in trainer.callbacks)
    if not autologs and not any(
        isinstance(log, (pl.loggers.TensorBoardLogger, pl.loggers.MLFlowLogger)) for log in trainer.loggers
    ):
        numbers = dict(metrics)
        if step is None:
            step = int(numbers.pop("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
        Session.current().record.log_metrics(numbers, step)


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()


def _share_run(pl: ModuleType, original: Callable[..., None], strategy: Any) -> None:
    original(strategy)
    session = Session.current()
    for logger in strategy.lightning_module.trainer.loggers:
        if isinstance(logger, pl.loggers.MLFlowLogger) and session.options.tracking and session.rank == 0:
            session.record.use_mlflow_run(logger._tracking_uri, logger.run_id)
