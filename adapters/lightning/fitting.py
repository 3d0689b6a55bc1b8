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

from hvdrl import jobs
from hvdrl.comm import world
from hvdrl.errors import Preempted
from hvdrl.plugins.patches import Patches
from hvdrl.resume.loop import Loop
from hvdrl.resume.things import Shapes

_FILE = "lightning.ckpt"


class Fitting:
    def __init__(self, patches: Patches, pl: ModuleType) -> None:
        self._pl = pl
        self._loop = Loop()
        self._fits = 0
        patches.wrap(pl.Trainer, "fit", self._fit)
        patches.wrap(pl.loops._FitLoop, "on_run_start", self._start)
        patches.wrap(pl.loops._FitLoop, "on_advance_end", self._after_epoch)
        patches.wrap(pl.loops._FitLoop, "on_run_end", self._finish)
        patches.wrap(pl.loops._TrainingEpochLoop, "on_advance_end", self._after_batch)
        patches.wrap(pl.loops._EvaluationLoop, "on_run_end", _after_validation)
        patches.wrap(
            pl.trainer.connectors.checkpoint_connector._CheckpointConnector, "restore_model", self._load
        )

    def _fit(self, original: Callable[..., None], trainer: Any, /, *a: Any, **k: Any) -> None:
        job, outer = jobs.require(), self._loop
        job.budget.announces = False
        call = inspect.signature(original).bind(trainer, *a, **k)
        with job.checkpoints.loop() as self._loop, tempfile.TemporaryDirectory() as folder:
            if saved := self._loop.files.pop(_FILE, None):
                call.arguments["ckpt_path"] = path = Path(folder, _FILE)
                path.write_bytes(saved)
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

    def _load(self, original: Callable[..., None], connector: Any) -> None:
        """Another job's checkpoint is refused before Lightning trips over it."""
        self._loop.require_fit({"model": Shapes(connector.trainer.lightning_module)})
        original(connector)

    def _start(self, original: Callable[..., None], fit_loop: Any) -> None:
        original(fit_loop)
        job, trainer = jobs.require(), fit_loop.trainer
        loaders = fit_loop._combined_loader.flattened
        sizes = [getattr(getattr(loader, "batch_sampler", None), "batch_size", None) for loader in loaders]
        if all(sizes):
            own, times = [job.budget.batch(size) for size in sizes], trainer.accumulate_grad_batches  # type: ignore[arg-type]
            parts = f" ({' + '.join(map(str, own))}, accumulated {times} times)" * (len(own) * times > 1)
            job.budget.announce(sum(own) * times, parts)
        for callback in trainer.checkpoint_callbacks:
            job.note("checkpoints", str(getattr(callback, "dirpath", None)))
        if not self._fits:
            job.run.params({"lightning": {"module": type(trainer.model).__name__, **trainer.model.hparams}})
        self._fits += 1
        self._loop.writers[_FILE] = partial(_dump, trainer)
        self._loop.restore({"model": Shapes(trainer.lightning_module)})

    def _after_batch(self, original: Callable[..., None], epoch_loop: Any, fetcher: Any) -> None:
        trainer = epoch_loop.trainer
        _agree_on_stopping(trainer)  # A rank that is to stop validates first.
        original(epoch_loop, fetcher)
        if not epoch_loop._should_accumulate() and not epoch_loop.done:
            self._loop.between_steps(trainer.global_step)

    def _after_epoch(self, original: Callable[..., None], fit_loop: Any) -> None:
        original(fit_loop)
        _agree_on_stopping(fit_loop.trainer)
        jobs.require().check()
        self._loop.between_steps(fit_loop.trainer.global_step)

    def _finish(self, original: Callable[..., None], fit_loop: Any) -> None:
        original(fit_loop)
        self._loop.finish(fit_loop.trainer.global_step)
        job = jobs.require()
        if job.options.tracking:
            weights = _dump(fit_loop.trainer, weights_only=True)
            name = "model.ckpt" if self._fits == 1 else f"model_{self._fits}.ckpt"
            job.keep(name, lambda path: Path(path).write_bytes(weights))


def _after_validation(original: Callable[..., Any], loop: Any) -> Any:
    outputs = original(loop)
    _agree_on_stopping(loop.trainer)
    return outputs


def _agree_on_stopping(trainer: Any) -> None:
    trainer.should_stop = world.group().any("ask whether to stop", trainer.should_stop)


def _dump(trainer: Any, weights_only: bool = False) -> bytes:
    buffer = io.BytesIO()
    torch.save(trainer._checkpoint_connector.dump_checkpoint(weights_only), buffer)
    return buffer.getvalue()
