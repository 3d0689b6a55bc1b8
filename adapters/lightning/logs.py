"""What a `Trainer` logs goes to the job's MLflow run, once."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from hvdrl import jobs
from hvdrl.plugins.patches import Patches
from hvdrl.report.run import Destination, SpooledRun


def install(patches: Patches, pl: ModuleType) -> None:
    connector = pl.trainer.connectors.logger_connector.logger_connector._LoggerConnector
    patches.wrap(connector, "log_metrics", partial(_log_metrics, pl))
    patches.wrap(pl.trainer.call, "_call_setup_hook", partial(_share_run, pl))


def _log_metrics(
    pl: ModuleType, original: Callable[..., None], connector: Any, metrics: Any, step: int | None = None
) -> None:
    original(connector, metrics, step)
    trainer = connector.trainer
    # These two reach the run by themselves.
    if not any(
        isinstance(log, (pl.loggers.TensorBoardLogger, pl.loggers.MLFlowLogger)) for log in trainer.loggers
    ):
        numbers = dict(metrics)
        if step is None:
            step = int(numbers.pop("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
        jobs.require().run.metrics(numbers, step)


def _share_run(pl: ModuleType, original: Callable[..., None], trainer: Any) -> None:
    original(trainer)
    run = jobs.require().run
    for logger in trainer.loggers:
        if isinstance(logger, pl.loggers.MLFlowLogger) and isinstance(run, SpooledRun):
            run.destination = partial(Destination, logger._tracking_uri, logger.run_id, None, None)
            run.follow()
