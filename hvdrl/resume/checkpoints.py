"""A job's checkpoint options, and the loops that honour them."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log, warn
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.errors import Preempted, UnsupportedError
from hvdrl.files import holders
from hvdrl.files.view import View
from hvdrl.host import trial
from hvdrl.options import Options
from hvdrl.report.run import Run
from hvdrl.resume import declared, identity
from hvdrl.resume.earlier import Earlier
from hvdrl.resume.logs import Writes
from hvdrl.resume.loop import Hooks, Loop, Place, SavedLoop
from hvdrl.resume.rescue import Rescue
from hvdrl.resume.signals import raise_on_termination
from hvdrl.resume.storage import CheckpointStorage
from hvdrl.sync.walk import Roots, stack_roots

_NEED_A_FOLDER = ("checkpoint_every", "keep_last", "resume")
# Not per job: a script may call its decorated function once per seed.
_loops: defaultdict[Path, dict[int, identity.Identity]] = defaultdict(dict)


class Checkpoints:
    """Opens the checkpoint folder, and gives each training loop its place in it."""

    def __init__(self, group: Group, state: JobState, run: Run, hooks: Hooks) -> None:
        self.declared = declared.outside_jobs.copy()
        self.writes = Writes()
        self._key = ""
        self._claimed = False  # Whether something acts on the options.
        self._group = group
        self._state = state
        self._run = run
        self._hooks = hooks
        self._store: CheckpointStorage | None = None
        self._running: SavedLoop | None = None
        self._rescue: Rescue | None = None
        self._undo = ExitStack()

    def open(self, view: Callable[[], View]) -> None:
        """A collective, once `checkpoint_dir` is known. `view` gives that through which the rank's writes go."""
        options = self._state.options
        if options.checkpoint_dir and self._store is None:
            self._store = CheckpointStorage(self._group, Path(options.checkpoint_dir).expanduser().absolute())
            self._key = self._store.open_job(any_command=options.resume == "any")
            self._run.keep_records_in(self._store.path / "mlflow")
            self._watch(view(), self._store)

    def settle_files(self) -> None:
        """A collective, at the end of a job that has gone well."""
        if self._store and self._store.was_used:
            ranks = self._group.gather("settle the earlier files", self.writes.earlier.settle())
            if kept := [path for paths in ranks.values() for path in paths]:
                self._state.note(
                    "earlier",
                    f"{len(kept)} file(s) of an earlier launch, such as {os.path.relpath(kept[0])}, "
                    f"are kept in {self.writes.earlier.folder}",
                )

    def close(self) -> None:
        if self._running:
            self._running.close()
        if self._store:
            self._store.close()
        self._undo.close()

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
            place = self._find_place(self._store)
            loop = self._running = SavedLoop(
                self._group, self._state, self._hooks, self._store, place, self.declared, self.writes
            )
            self._join_run(self._store, place.number, resumes=loop.step > 0)
            try:
                yield loop
            finally:
                self._running = None
                loop.close()

    def claim_for_library_files(self) -> None:
        """For a library that cannot resume, but whose own files follow `checkpoint_every` and `keep_last`."""
        self._claimed = self._claimed or self._store is None

    def first_step(self, find: Callable[[Roots], Mapping[str, Any]]) -> None:
        """If no loop saves, the weights are at least to be rescued."""
        if self._claimed or not (given := self._given()):
            return
        if self._store is None:
            raise UnsupportedError(f"{call_site()}: {given[0]} needs checkpoint_dir. Set that too.")
        self.tidy_up_on_signals()
        if self._group.rank == 0:
            self._rescue = Rescue(self._store.path, find, stack_roots())
            text = (
                "this training could not be resumed, since hvdrl does not know its loop. A signal or a failure "
                f"leaves its weights in {self._store.path}. To resume, loop over hvdrl.resumable()"
            )
            self._hooks.summary.note("rescue", text) if trial.current() else warn(
                f"checkpoint_dir is set, but {text}."
            )

    def tidy_up_on_signals(self) -> None:
        self._undo.callback(raise_on_termination())

    def rescue(self, error: BaseException | None) -> None:
        """For a job that is cut short. Any thread may call this."""
        if self._rescue and not self._running and type(error) is not Preempted:
            self._rescue.save(error, self._state.steps)

    def _watch(self, view: View, store: CheckpointStorage) -> None:
        now = datetime.now(timezone.utc)
        stamp = self._group.broadcast("name the launch", now, True)
        folder = f"{store.path}/earlier/{stamp:%Y%m%d-%H%M%S-%f}" if store.was_used else None
        view.keeper = self.writes.earlier = Earlier(folder, view.scope.start)
        view.listener = self.writes
        paths = {view.meant(path): path for path in holders.being_written()}
        older = {real: path for path, real in paths.items() if view.scope.covers(path)}
        for real, file in holders.handles(older, (io.TextIOWrapper, io.BufferedWriter)):
            self.writes.has_opened(older[real], file, getattr(file, "mode", "w"))

    def _find_place(self, store: CheckpointStorage) -> Place:
        earlier, stored = _loops[store.path], store.loops()
        own = identity.here(earlier.values())
        place = self._group.broadcast(
            "find the loop", Place(identity.choose(own, stored, earlier), own), True
        )
        earlier[place.number] = place.identity
        log.debug("checkpoints: the loop at %s is the folder's number %d", call_site(), place.number)
        if place.number not in stored and stored.keys() - earlier.keys():
            self._hooks.summary.say(
                "checkpoints", f"{store.path} has none of this loop, which starts at step 0"
            )
        return Place(*place)

    def _join_run(self, store: CheckpointStorage, number: int, resumes: bool) -> None:
        run, name = self._run, store.run_name(number)
        run.sequence.hint()
        run.look_for_new_training()
        known = name or (None if resumes else run.name)
        run.continue_as(self._key, number, known)
        store.note_run_name(number, self._state.options.run_name or (known and run.name) or "")

    def _given(self) -> list[str]:
        names = ("checkpoint_dir", *_NEED_A_FOLDER)
        return [name for name in names if getattr(self._state.options, name) != getattr(Options, name)]
