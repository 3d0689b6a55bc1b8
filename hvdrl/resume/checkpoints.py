"""A job's checkpoint options, and the loops that honour them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvdrl.base.frames import call_site
from hvdrl.base.messages import warn
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.errors import UnsupportedError
from hvdrl.options import Options
from hvdrl.report.run import Run
from hvdrl.resume.loop import Hooks, Loop, SavedLoop
from hvdrl.resume.storage import CheckpointStorage

_NEED_A_FOLDER = ("checkpoint_every", "keep_last", "checkpoint_buffers", "resume")
_loops: Counter[Path] = Counter()  # Not per job: a script may call its decorated function once per seed.


class Checkpoints:
    """Opens the checkpoint folder, and gives each training loop its place in it."""

    def __init__(self, group: Group, state: JobState, run: Run, hooks: Hooks) -> None:
        self._claimed = False  # Whether something acts on the options.
        self._group = group
        self._state = state
        self._run = run
        self._hooks = hooks
        self._store: CheckpointStorage | None = None
        self._running: SavedLoop | None = None

    def open(self) -> None:
        """A collective, once `checkpoint_dir` is known. The run must learn its key before it records."""
        options = self._state.options
        if options.checkpoint_dir and self._store is None:
            self._store = CheckpointStorage(self._group, Path(options.checkpoint_dir).expanduser().absolute())
            key = self._store.job_key(any_command=options.resume == "any")
            self._run.continue_as(key, self._store.path / "mlflow")

    def close(self) -> None:
        if self._running:
            self._running.close()
        if self._store:
            self._store.close()

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        """Around a training loop. Without `checkpoint_dir` the loop's methods do nothing."""
        if self._store is None and (given := self._given()):
            raise UnsupportedError(f"{call_site()}: {given[0]} needs checkpoint_dir. Set that too.")
        if self._store is None or self._state.on_the_side:
            yield Loop()
        elif self._running:
            if self._group.rank == 0:
                warn("This training loop runs inside another, so it is not saved, and never resumes.")
            yield Loop()
        else:
            self._claimed = True
            _loops[self._store.path] += 1
            number = _loops[self._store.path]
            loop = self._running = SavedLoop(self._group, self._state, self._hooks, self._store, number)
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
        return [name for name in names if getattr(self._state.options, name) != getattr(Options, name)]
