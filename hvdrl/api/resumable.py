"""The calls that let a loop of one's own save and resume."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

from hvdrl.job import open_jobs
from hvdrl.resume import own_state
from hvdrl.resume.cycle import Cycle
from hvdrl.resume.loop import Loop

T = TypeVar("T")


def resumable(steps: int, /, **things: Any) -> Iterator[int]:
    """Count like `range(steps)`, saving the named things between steps, and starting where a checkpoint left off.

    They are restored in place before the first step. Without `checkpoint_dir` this only counts.
    """
    remaining = range(steps)
    job = open_jobs.current()
    with job.checkpoints.loop() if job else nullcontext(Loop()) as loop:
        loop.restore(things)
        if job:
            job.start_training()
        for step in remaining[loop.step :]:
            loop.between_steps(step)
            yield step
        loop.finish(len(remaining))
    if job and job.trainings:
        job.trainings.end()


def remember(**things: Any) -> None:
    """Have the checkpoints of the loops that follow, a library's too, hold these things and restore them in place.

    They are of the kinds that `resumable` takes, and each rank has its own. Without `checkpoint_dir` nothing happens.
    """
    job = open_jobs.current()
    (job.checkpoints.own if job else own_state.OwnState()).remember(things)
    if job is None:
        own_state.before_job.update(things)


def cycle(loader: Iterable[T]) -> Iterator[T]:
    """A loader's batches, pass after pass. Given to `resumable`, it goes on from the batch that came next."""
    return Cycle(loader)
