"""`Session`: all that an adapter can ask of the job that it runs in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hvdrl.adapter.parts import Data, Disk, Model, Record, Work
from hvdrl.base.frames import call_site
from hvdrl.comm import world
from hvdrl.comm.group import Group
from hvdrl.errors import UnsupportedError
from hvdrl.job import open_jobs
from hvdrl.job.job import Job
from hvdrl.options import Options


class Session:
    """An adapter's handle on the open job. Get it from `Adapter.session`, or anywhere from `Session.current()`.

    Every method also works in one process, where it changes no number. A method that is called a collective
    waits for the other ranks, which must all call it at the same point. Do not store a session on an agent,
    which may be pickled.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self.model, self.data, self.work = Model(job), Data(job), Work(job)
        self.record, self.disk = Record(job), Disk(job)

    def __getattr__(self, name: str) -> Any:
        """No two parts share a method's name, so `session.attach` is short for `session.model.attach`."""
        for part in vars(self).values():
            if not isinstance(part, Job) and hasattr(part, name):
                return getattr(part, name)
        raise AttributeError(f"A Session has no {name!r}.")

    @classmethod
    def current(cls) -> "Session":
        """That of the open job. A wrapper that an adapter has installed runs only while there is one."""
        job = open_jobs.current()
        if job is None:
            raise UnsupportedError(
                f"{call_site()}: this object was set up inside an hvdrl job, which has ended. "
                "Use it inside the decorated function, or build another."
            )
        return vars(job).get("session") or vars(job).setdefault("session", cls(job))

    @staticmethod
    def is_open() -> bool:
        """Whether there is a job, for an object that may outlast it."""
        return open_jobs.current() is not None

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return self._job.group.rank

    @property
    def distributed(self) -> bool:
        """Whether other ranks are running this code too. It is false in one process, and under `main_only`.

        To decide what to patch, ask `hvdrl.size()` instead: a library may first be imported under `main_only`.
        """
        return self._job.state.distributed

    @property
    def on_the_side(self) -> bool:
        """Whether this is one rank's private work, such as an evaluation under `main_only`."""
        return self._job.state.on_the_side

    @property
    def group(self) -> Group:
        """The ranks that are running this code, for collectives. Those that have finished are left out."""
        return world.group()

    @property
    def hosts(self) -> list[str]:
        """The name of each rank's host. It is empty in one process."""
        return [entry.host for entry in self._job.world.hardware] if self._job.world else []

    @property
    def options(self) -> Options:
        """The job's options, as attributes with the names of `docs/options.md`."""
        return self._job.state.options

    @property
    def training(self) -> bool:
        """Whether a training is under way, so that each rank draws its own numbers. It is false in one process."""
        if self._job.trainings:
            self._job.trainings.refresh()
        return self._job.state.training

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A collective. Inside, each rank runs plain PyTorch, and may do other work than the rest."""
        with open_jobs.drawing_alike_after(), open_jobs.alone():
            yield

    def on_close(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call this when the job ends well. Returns a function that withdraws the request."""
        self._job.on_close.append(callback)
        return partial(self._job.on_close.remove, callback)
