"""The calls for doing by hand what a job otherwise does by itself."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from hvdrl import jobs
from hvdrl.comm import children, world
from hvdrl.comm.group import Group
from hvdrl.errors import UnsupportedError
from hvdrl.frames import call_site
from hvdrl.sync import copies, settings
from hvdrl.sync.engine import Engine
from hvdrl.sync.walk import walk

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
        job = jobs.current_or_explicit()
        assert job.engine is not None
        fp16 = codec in ("fp16", "FP16Compressor")
        if fp16:
            job.expect_halves()
        job.engine.replicas.learn_names(dict(named_parameters or ()), better=True)
        job.engine.track(optimizer, force=True, late=False, compress=fp16)
        job.start_training()
    # Optimizers pickle and copy only their state, groups and defaults, so these two stay behind.
    optimizer.synchronize = partial(_synchronize, weakref.ref(optimizer))  # type: ignore[attr-defined]
    optimizer.skip_synchronize = partial(_skip_synchronize, weakref.ref(optimizer))  # type: ignore[attr-defined]
    return optimizer


def broadcast(*things: Any) -> None:
    """Give every rank rank 0's modules, optimizers, tensors and normalisers, or those inside an agent."""
    group, found, pieces = _collect("broadcast", things)
    if group.size > 1:
        difference = _compare(group, "call hvdrl.broadcast()", pieces)
        copies.make_equal(group, pieces, difference)
        if engine := _engine():
            engine.replicas.rebase_normalisers(found)


def assert_in_sync(*things: Any) -> None:
    """Raise on every rank, naming each tensor that differs. Without arguments, run the replica check."""
    if not things:
        if job := jobs.current():
            job.check()
        return
    group, found, pieces = _collect("assert_in_sync", things)
    if group.size > 1:
        for path, thing in found.items():
            if isinstance(thing, Optimizer):
                pieces[f"{path}.param_groups"] = settings.read(thing)
        difference = _compare(group, "call hvdrl.assert_in_sync()", pieces)
        difference.require_same_values(difference.values, f"This was found at {call_site()}.")


def log(metrics: Mapping[Any, Any], step: int | None = None) -> None:
    """Record rank 0's numbers in the job's MLflow run. It waits for nothing, and any rank may skip it."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"log() takes a dictionary, as in log({{'loss': 0.5}}, step=1), not {metrics!r}.")
    if jobs.current() or not children.is_child():
        jobs.current_or_explicit().run.metrics(metrics, step)


def _collect(caller: str, things: tuple[Any, ...]) -> tuple[Group, dict[str, Any], dict[str, Any]]:
    job = jobs.current()
    found: dict[str, Any] = {}
    given: set[int] = set()
    for position, thing in enumerate(things):
        label = f"argument {position + 1}"
        roots = [(label + path, leaf) for path, leaf in _leaves(thing)]
        given |= {id(leaf) for _, leaf in roots}
        inside = job.find(roots) if job else walk(roots)
        if not inside:
            raise TypeError(
                f"{call_site()}: {caller}() found no module, optimizer or tensor in its argument {position + 1}, "
                f"a {type(thing).__name__}. Build the agent's networks first, or use hvdrl.gather() for plain values."
            )
        found |= inside
    # An agent's other tensors are its data: replay buffers and the like stay each rank's own.
    found = {
        path: thing
        for path, thing in found.items()
        if id(thing) in given or not isinstance(thing, Tensor) or (thing.requires_grad and thing.is_leaf)
    }
    ordered = sorted(
        found.items(), key=lambda item: isinstance(item[1], Optimizer)
    )  # Modules know the names.
    pieces = copies.unique(pair for path, thing in ordered for pair in copies.pieces(path, thing))
    return world.group(), found, pieces


def _leaves(thing: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What plain containers hold: a state dict, a list of modules, `module.parameters()`."""
    if isinstance(thing, (dict, list, tuple, Iterator)):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from _leaves(item, f"{path}[{key!r}]")
    else:
        yield path, thing


def _compare(group: Group, what: str, pieces: dict[str, Any]) -> copies.Difference:
    difference = copies.compare(group, what, pieces, {}, everyone=True)
    difference.require_same_shapes(difference.shapes + difference.lonely)
    return difference


def _engine() -> Engine | None:
    job = jobs.current()
    return job.engine if job and job.together else None


def _synchronize(ref: weakref.ref[Optimizer]) -> None:
    """Average the gradients now, so that code which edits them by hand sees the mean."""
    engine, optimizer = _engine(), ref()
    if engine and optimizer:
        engine.synchronize(optimizer)


@contextmanager
def _skip_synchronize(ref: weakref.ref[Optimizer]) -> Iterator[None]:
    """Promise that every rank has edited the averaged gradients alike, which saves averaging them again."""
    engine, optimizer = _engine(), ref()
    if engine and optimizer:
        engine.trust(optimizer)
    yield
