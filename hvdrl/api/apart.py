"""The calls that say where ranks are meant to differ."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from hvdrl.files import scope
from hvdrl.job import open_jobs
from hvdrl.sync import local as declared

T = TypeVar("T")


def local(thing: T) -> T:
    """Declare that each rank has its own, and return it. hvdrl then never sends, merges, divides or compares it.

    It takes a module, a tensor, an optimizer, a normaliser, a dataset, a loader, an object that holds some of those,
    a setting's value or name, or the `Path` of a file or folder. It waits for nothing.
    """
    if isinstance(thing, os.PathLike):
        scope.declared.add(os.path.abspath(thing))
    declared.declare(thing)
    if (job := open_jobs.current()) and job.engine and not isinstance(thing, (int, float, str, os.PathLike)):
        job.engine.release_local()
    return thing


@contextmanager
def training() -> Iterator[None]:
    """Inside, each rank draws its own random numbers, whatever the code seeds. Afterwards all draw rank 0's."""
    job = open_jobs.current()
    with ExitStack() as stack:
        if job:
            stack.enter_context(job.run.sequence.one_training())
        if job and job.trainings:
            stack.enter_context(job.trainings.call())
            job.trainings.start()
        yield
