"""`DistributedOptimizer`, which distributes one optimizer by hand, as Horovod's function does."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from hvdrl.base.frames import call_site
from hvdrl.comm import world
from hvdrl.errors import UnsupportedError
from hvdrl.job import open_jobs

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def DistributedOptimizer(
    optimizer: AnyOptimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = None,
    backward_passes_per_step: int = 1,
    op: Any = None,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: Any = None,
) -> AnyOptimizer:
    """Distribute an optimizer in place, from rank 0's parameters and state, and return it.

    It gains `synchronize()` and `skip_synchronize()`. The arguments are those of Horovod's function.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"DistributedOptimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    if backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step={backward_passes_per_step} is not valid. Use 1 or more.")
    codec = getattr(compression, "__name__", compression)
    refusals = [
        (
            "compression",
            codec not in (None, "none", "NoneCompressor", "fp16", "FP16Compressor"),
            "only fp16 is",
        ),
        ("op", op not in (None, 0), "only hvd.Average is; lr_scale='linear' gives SGD the step of hvd.Sum"),
        (
            "gradient_predivide_factor",
            gradient_predivide_factor != 1,
            "sums are in float32 or wider, so drop it",
        ),
        (
            "process_set",
            getattr(process_set, "ranks", None) and process_set.process_set_id != 0,
            "all ranks take part",
        ),
    ]
    for name, refused, reason in refusals:
        if refused:
            raise UnsupportedError(
                f"{call_site()}: DistributedOptimizer does not support this {name}: {reason}."
            )
    if world.group().size > 1:
        job = open_jobs.current_or_explicit()
        assert job.engine is not None
        fp16 = codec in ("fp16", "FP16Compressor")
        if fp16:
            job.expect_halves()
        job.engine.replicas.learn_names(dict(named_parameters or ()), better=True)
        job.engine.track(optimizer, force=True, late=False, compress=fp16)
        if job.trainings:
            job.trainings.expect(optimizer)
    # Optimizers pickle and copy only their state, groups and defaults, so these two stay behind.
    optimizer.synchronize = partial(_synchronize, weakref.ref(optimizer))  # type: ignore[attr-defined]
    optimizer.skip_synchronize = partial(_skip_synchronize, weakref.ref(optimizer))  # type: ignore[attr-defined]
    return optimizer


def _synchronize(ref: weakref.ref[Optimizer]) -> None:
    """Average the gradients now, so that code which edits them by hand sees the mean."""
    engine, optimizer = open_jobs.engine(), ref()
    if engine and optimizer:
        engine.synchronize(optimizer)


@contextmanager
def _skip_synchronize(ref: weakref.ref[Optimizer]) -> Iterator[None]:
    """Promise that every rank has edited the averaged gradients alike, which saves averaging them again."""
    engine, optimizer = open_jobs.engine(), ref()
    if engine and optimizer:
        engine.trust(optimizer)
    yield
