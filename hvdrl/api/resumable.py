"""The calls that let a loop of one's own save and resume."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

from hvdrl.job import open_jobs
from hvdrl.resume import declared
from hvdrl.resume.cycle import Cycle
from hvdrl.resume.loop import Loop

T = TypeVar("T")


def resumable(steps: int, /, **things: Any) -> Iterator[int]:
    """Count like `range(steps)`, saving all that the loop changes, and starting where a checkpoint left off.

    Nothing has to be named. What is, has to be there in each launch, and is saved through its `state_dict` if it has
    one. Without `checkpoint_dir` this only counts.
    """
    remaining = range(steps)
    job = open_jobs.current()
    with job.checkpoints.loop() if job else nullcontext(Loop()) as loop:
        loop.is_own = True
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
    """Have the checkpoints of the loops that follow, a library's too, hold these things.

    It is for what the script's variables do not lead to, and for an object that only its `state_dict` can save.
    """
    _declared().remembered.update(things)


def forget(*things: Any) -> None:
    """Keep these out of the checkpoints of the loops that follow. Text is the name of a variable or an attribute."""
    _declared().forgotten.extend(things)


def _declared() -> declared.Declared:
    job = open_jobs.current()
    return job.checkpoints.declared if job else declared.outside_jobs


def cycle(loader: Iterable[T]) -> Iterator[T]:
    """A loader's batches, pass after pass. Given to `resumable`, it goes on from the batch that came next."""
    return Cycle(loader)
