"""A job's checkpoint options, and the loops that honour them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hvdrl.errors import UnsupportedError, warn
from hvdrl.frames import call_site
from hvdrl.options import Options
from hvdrl.resume.loop import Loop, SavedLoop
from hvdrl.resume.store import Store

if TYPE_CHECKING:
    from hvdrl.job import Job

_NEED_A_FOLDER = ("checkpoint_every", "keep_last", "checkpoint_buffers", "resume")
_loops: Counter[Path] = Counter()  # Not per job: a script may call its decorated function once per seed.


class Checkpoints:
    def __init__(self, job: "Job") -> None:
        self._claimed = False  # Whether something acts on the options.
        self._job = job
        self._store: Store | None = None
        self._running: SavedLoop | None = None

    def open(self) -> None:
        """A collective, once `checkpoint_dir` is known. The run must learn its key before it records."""
        options = self._job.options
        if options.checkpoint_dir and self._store is None:
            self._store = Store(self._job.group, Path(options.checkpoint_dir).expanduser().absolute())
            key = self._store.job_key(any_command=options.resume == "any")
            self._job.run.continue_as(key, self._store.path / "mlflow")

    def close(self) -> None:
        if self._running:
            self._running.close()
        if self._store:
            self._store.close()

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        """Around a training loop. Without `checkpoint_dir` the loop's methods do nothing."""
        job = self._job
        if self._store is None and (given := self._given()):
            raise UnsupportedError(f"{call_site()}: {given[0]} needs checkpoint_dir. Set that too.")
        if self._store is None or (job.engine and not job.together):
            yield Loop()
        elif self._running:
            if job.group.rank == 0:
                warn("This training loop runs inside another, so it is not saved, and never resumes.")
            yield Loop()
        else:
            self._claimed = True
            _loops[self._store.path] += 1
            loop = self._running = SavedLoop(job, self._store, _loops[self._store.path])
            try:
                yield loop
            finally:
                self._running = None
                loop.close()

    def claim_for_library_files(self) -> None:
        """For a library that cannot resume, but whose own files follow `checkpoint_every` and `keep_last`."""
        self._claimed = self._claimed or self._store is None

    def require_honoured(self) -> None:
        if not self._claimed and (given := self._given()):
            raise UnsupportedError(
                f"{call_site()}: {given[0]} is set, but this training could not be resumed. Checkpoints need "
                "d3rlpy, Stable-Baselines3, Lightning, or a loop over hvdrl.resumable()."
            )

    def _given(self) -> list[str]:
        names = ("checkpoint_dir", *_NEED_A_FOLDER)
        return [name for name in names if getattr(self._job.options, name) != getattr(Options, name)]
