"""`Trainer.fit`: what is said at its start, how its ranks stop together, and its checkpoints."""

import inspect
import io
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hvdrl import Preempted
from hvdrl.adapter import Attributes, Loop, Patches, Session, Shapes, Sooner
from hvdrl.adapters.lightning import pacing

_FILE = "lightning.ckpt"
_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


class Fitting:
    """Follows each call of `fit` from its start to its end."""

    def __init__(self, patches: Patches, pl: ModuleType) -> None:
        self._pl = pl
        self._loop = Loop()
        self._report_batch: Callable[[int, str], None]
        self._sooner: Sooner
        self._asked_for_steps = False
        patches.wrap(pl.Trainer, "fit", self._fit)
        patches.wrap(pl.Trainer, "estimated_stepping_batches", self._estimate)
        # A strategy's hooks come after those of the callbacks and the module. One process keeps its own strategy.
        patches.wrap(pl.strategies.Strategy, "load_model_state_dict", self._load)
        patches.wrap(pl.strategies.Strategy, "training_step", _training_step)
        patches.wrap(pl.strategies.Strategy, "on_train_start", self._start)
        patches.wrap(pl.strategies.Strategy, "on_train_end", self._finish)
        # No hook comes after the schedulers, the validation and the counters, which a checkpoint has to hold.
        patches.wrap(pl.loops._FitLoop, "on_advance_end", self._after_epoch)
        patches.wrap(pl.loops._TrainingEpochLoop, "on_advance_end", self._after_batch)

    def _fit(self, original: Callable[..., None], trainer: Any, /, *a: Any, **k: Any) -> None:
        session, outer = Session.current(), self._loop
        self._report_batch = session.work.defer_batch_report()
        call = inspect.signature(original).bind(trainer, *a, **k)
        session.record.record_as(call.arguments["model"], _step, _save, ".ckpt")
        with (
            session.model.training_call(),
            session.disk.loop() as self._loop,
            session.work.sooner() as self._sooner,
            tempfile.TemporaryDirectory() as folder,
        ):
            self._asked_for_steps = False
            if self._sooner.factor > 1:
                pacing.scale(self._sooner, trainer)
            if saved := self._loop.files.pop(_FILE, None):
                call.arguments["ckpt_path"] = path = Path(folder, _FILE)
                path.write_bytes(saved)
            for number, logger in enumerate(log for log in trainer.loggers if hasattr(log, "_version")):
                if logger._version is None:  # Its log goes on in the folder of the first launch.
                    logger._version = self._loop.peek(f"logger {number}", {}).get("_version")
            try:
                original(*call.args, **call.kwargs)
            except (
                self._pl.utilities.exceptions.SIGTERMException
            ):  # Its exit code would say that all went well.
                raise Preempted(
                    f"SIGTERM ended the job at step {trainer.global_step}.", signal.SIGTERM
                ) from None
            finally:
                self._loop = outer

    def _estimate(self, original: Callable[..., Any], trainer: Any) -> Any:
        self._asked_for_steps = True
        return original(trainer)

    def _load(self, original: Callable[..., None], strategy: Any, /, *a: Any, **k: Any) -> None:
        """Another job's checkpoint is refused before Lightning trips over it."""
        self._loop.require_fit({"model": Shapes(strategy.lightning_module)})
        original(strategy, *a, **k)

    def _start(self, original: Callable[..., None], strategy: Any) -> None:
        original(strategy)
        session, trainer = Session.current(), strategy.lightning_module.trainer
        loaders = trainer.fit_loop._combined_loader.flattened
        sizes = [getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in loaders]
        if all(sizes):
            own, times = [session.work.batch_size(size) for size in sizes], trainer.accumulate_grad_batches  # type: ignore[arg-type]
            parts = f" ({' + '.join(map(str, own))}, accumulated {times} times)" * (len(own) * times > 1)
            self._report_batch(sum(own) * times, parts)
        for callback in trainer.checkpoint_callbacks:
            session.record.note("models", str(getattr(callback, "dirpath", None)))
        if self._sooner.factor > 1:
            pacing.require_scaled(self._sooner, trainer, self._asked_for_steps)
        with self._sooner.undone():
            settings = {name: getattr(trainer, name) for name in _SETTINGS}
        module = {"module": type(trainer.model).__name__, **trainer.model.hparams}
        session.record.log_params({"lightning": {**module, "trainer": settings}})
        numbers = {name: value for name, value in module.items() if isinstance(value, float)}
        session.model.attach({}, numbers | settings)
        self._loop.callbacks, self._loop.leaves = [trainer.lightning_module, *trainer.callbacks], [trainer]
        self._loop.leaves += [
            *trainer.optimizers,
            *trainer.loggers,
            *filter(_is_lightnings, trainer.callbacks),
        ]
        self._loop.settings = numbers | {
            name: settings[name] for name in _SETTINGS if not name.startswith("max_")
        }
        self._loop.settings["optimizers"] = [optimizer.defaults for optimizer in trainer.optimizers]
        own = [logger for logger in trainer.loggers if hasattr(logger, "_version")]
        self._loop.extras = {f"logger {n}": Attributes(logger, ["_version"]) for n, logger in enumerate(own)}
        self._loop.extras["tables"] = [
            log.experiment for log in own if isinstance(log, self._pl.loggers.CSVLogger)
        ]
        self._loop.writers[_FILE] = partial(_dump, trainer)
        self._loop.restore({"model": Shapes(trainer.lightning_module)})

    def _after_batch(self, original: Callable[..., None], epoch_loop: Any, fetcher: Any) -> None:
        trainer = epoch_loop.trainer
        agree_on_stopping(trainer)  # A rank that is to stop validates first.
        original(epoch_loop, fetcher)
        if not epoch_loop._should_accumulate() and not epoch_loop.done:
            self._loop.between_steps(trainer.global_step)

    def _after_epoch(self, original: Callable[..., None], fit_loop: Any) -> None:
        original(fit_loop)
        agree_on_stopping(fit_loop.trainer)
        Session.current().model.check()
        self._loop.between_steps(fit_loop.trainer.global_step)

    def _finish(self, original: Callable[..., None], strategy: Any) -> None:
        original(strategy)
        trainer = strategy.lightning_module.trainer
        self._loop.finish(trainer.global_step)
        session = Session.current()
        if session.options.tracking:
            weights = _dump(trainer, weights_only=True)
            session.record.log_file("model.ckpt", lambda path: Path(path).write_bytes(weights))


def agree_on_stopping(trainer: Any) -> None:
    """A collective. If a callback has asked to stop on any rank, all stop."""
    trainer.should_stop = Session.current().group.any("ask whether to stop", trainer.should_stop)


def _training_step(
    original: Callable[..., Any], strategy: Any, batch: Any = None, /, *a: Any, **k: Any
) -> Any:
    work = Session.current().work
    with work.updating():
        return original(strategy, work.samples(batch), *a, **k)


def _is_lightnings(callback: Any) -> bool:
    """Those are in its own file."""
    return type(callback).__module__.startswith(("lightning", "pytorch_lightning"))


def _step(module: Any) -> int:
    """The one at which Lightning logs."""
    return int(module._trainer.fit_loop.epoch_loop._batches_that_stepped) if module._trainer else 0


def _save(module: Any, path: str) -> None:
    Path(path).write_bytes(_dump(module.trainer, weights_only=True))


def _dump(trainer: Any, weights_only: bool = False) -> bytes:
    buffer = io.BytesIO()
    torch.save(trainer._checkpoint_connector.dump_checkpoint(weights_only), buffer)
    return buffer.getvalue()
