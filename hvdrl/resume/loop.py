"""One training loop's checkpoints: it resumes at its start, and saves between its steps."""

import math
import signal
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from hvdrl.base.state import JobState
from hvdrl.comm import elastic
from hvdrl.comm.group import Group
from hvdrl.data import streams
from hvdrl.errors import CheckpointError, Preempted
from hvdrl.report.summary import Summary
from hvdrl.resume import encoding, identity, states
from hvdrl.resume.command import command, is_this_command, shown
from hvdrl.resume.own_state import OwnState
from hvdrl.resume.schedule import Schedule
from hvdrl.resume.signals import Signals
from hvdrl.resume.states import Attributes
from hvdrl.resume.storage import CheckpointStorage

_SHARED = "shared.pt"
_EVERY, _KEEP = "10min", 3
_QUICK_STEP, _STRIDE = 0.02, 8  # Steps this quick look for signals only every so often.
_LISTED = 10


class Hooks(NamedTuple):
    """What a loop needs from the rest of the job."""

    start_training: Callable[[], None]
    check: Callable[[], None]
    counters: Callable[[], Mapping[str, Attributes]]
    """With these, checks fall on the same steps and curves go on, as if the job had never ended."""
    restored: Callable[[Mapping[str, Any]], None]
    resumed: Callable[[int], None]
    summary: Summary


class Place(NamedTuple):
    """A loop's number in the folder, and what a later launch knows it by."""

    number: int
    identity: identity.Identity


class Loop:
    """One training loop, as checkpoints see it. Without `checkpoint_dir` its methods do nothing."""

    saves = False
    """Whether the job has a `checkpoint_dir`, and this loop saves there."""
    step = 0
    """How many steps the checkpoint had behind it."""
    _lacks_buffers = False

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        """What the checkpoint holds of a library's own files."""
        self.writers: dict[str, Callable[[], bytes]] = {}
        """Makes those files. Every rank calls each."""
        self.extras: dict[str, Any] = {}
        """Things that are saved too, but that a later launch need not have."""
        self.callbacks: list[Any] = []
        """The script's. A record that one keeps in an attribute, such as its best score, is saved too."""

    def peek(self, name: str, default: Any) -> Any:
        """The saved state of one of the things, before `restore`."""
        return default

    def require_fit(self, named: Mapping[str, Any]) -> None:
        """Raise if the checkpoint is not of these things. `restore` does so too."""

    def restore(self, named: Mapping[str, Any], buffers: Mapping[str, Any] | None = None) -> bool:
        """Name what the loop trains with, and load it. Returns whether the buffers were loaded too."""
        return False

    def refilled_at(self, now: int, warm_up: int) -> int:
        """The count from which to update again: after another `warm_up`, if a resumed loop has lost its replay.

        A trained model would soon forget all, if it learned from the first few samples.
        """
        return now + warm_up if self._lacks_buffers else 0

    def between_steps(self, step: int) -> None:
        """Call this on every rank, with the number of steps done, wherever the loop could be resumed."""

    def finish(self, step: int) -> None:
        """A later launch then passes through this loop without training."""


class SavedLoop(Loop):
    """A loop that loads the newest of its checkpoints, and writes new ones."""

    saves = True

    def __init__(
        self,
        group: Group,
        state: JobState,
        hooks: Hooks,
        store: CheckpointStorage,
        place: Place,
        own: OwnState,
    ) -> None:
        super().__init__()
        self._group, self._state, self._hooks = group, state, hooks
        self._store, (self._number, self._identity), self._script = store, place, own
        self._things: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}
        self._signals = Signals()
        self._loaded = store.load(self._number)
        if self._loaded:
            self._shared = encoding.loads(self._loaded.files.pop(_SHARED))
            self._own = encoding.loads(self._loaded.own)
            self._loaded.files.pop(identity.FILE, None)
            self.step, self.files = self._shared["step"], self._loaded.files
            self._lacks_buffers = not self._own["buffers"]
        self._saved_step = self.step
        self._schedule = Schedule(self._state.options.checkpoint_every or _EVERY, self.step)
        self._countdown, self._stride, self._polled = 1, 1, -math.inf

    def peek(self, name: str, default: Any) -> Any:
        return self._own["states"].get(name, default) if self._loaded else default

    def require_fit(self, named: Mapping[str, Any]) -> None:
        self._things = dict(pair for name, thing in named.items() for pair in states.unfold(name, thing))
        if self._loaded:
            self._require_same_job(self._loaded.path)

    def restore(self, named: Mapping[str, Any], buffers: Mapping[str, Any] | None = None) -> bool:
        self.require_fit(named)
        self._buffers = dict(buffers or {})
        self._script.begin(self.callbacks)
        encoding.dumps(self._own_states(self._things))  # Better to fail now than at the first checkpoint.
        self._hooks.start_training()
        with_buffers = self._loaded is not None and self._load()
        every = self._state.options.checkpoint_every or _EVERY
        self._hooks.summary.note(
            "checkpoints", f"{self._store.path}, every {every}{' steps' * isinstance(every, int)}"
        )
        self._schedule.saved(self.step)
        self._signals.catch()
        return with_buffers

    def between_steps(self, step: int) -> None:
        due = self._schedule.due_by_steps(step)
        self._countdown -= 1
        if due or not self._countdown:
            self._agree(step, due)

    def finish(self, step: int) -> None:
        self._agree(step, due=True, finished=True)

    def close(self) -> None:
        self._script.end()
        self._signals.release()

    def _agree(self, step: int, due: bool, finished: bool = False) -> None:
        slow = monotonic() - self._polled > _QUICK_STEP * self._stride
        own = self._signals.received, elastic.hosts_changed(), self._schedule.due_by_time(), slow
        ranks = self._group.gather("agree on a checkpoint", own, everyone=True).values()
        number, regroup, on_time, slow = map(max, zip(*ranks, strict=True))
        if (due or on_time or number or regroup) and step > self._saved_step:
            self._save(step, finished)
        self._countdown = self._stride = 1 if slow else _STRIDE
        self._polled = monotonic()
        if number or regroup:
            self._signals.received = 0
            cause = signal.Signals(number).name if number else "A change of hosts"
            raise Preempted(
                f"{cause} ended the job at step {step}, which is saved in {self._store.path}.", number
            )

    def _save(self, step: int, finished: bool) -> None:
        self._hooks.check()  # So that no checkpoint is of ranks that have drifted apart.
        shared = {
            "step": step,
            "command": command(),
            "layout": states.layout(self._things),
            "states": {path: states.read(t) for path, t in self._things.items() if states.is_shared(t)},
        }
        own = {
            "streams": streams.Globals.read().as_stored(),
            "counters": self._own_states({**self._hooks.counters(), **self.extras}) | self._script.read(),
            "states": self._own_states(self._things),
            "buffers": self._own_states(self._buffers) if self._state.options.checkpoint_buffers else {},
        }
        files = {_SHARED: encoding.dumps(shared)} if self._store.keeps else {}
        files[identity.FILE] = self._identity.as_bytes(finished)
        files |= {name: write() for name, write in self.writers.items()}
        self._store.save(
            self._number, step, files, encoding.dumps(own), self._state.options.keep_last or _KEEP
        )
        self._saved_step = step
        self._schedule.saved(step)

    def _load(self) -> bool:
        loaded = self._loaded
        assert loaded is not None
        own, self._own, self._loaded = self._own, None, None
        all_states = self._shared.pop("states") | own["states"]
        for found, saved in [
            (self._things, all_states),
            (self._buffers, own["buffers"]),
            ({**self._hooks.counters(), **self.extras}, own["counters"]),
        ]:
            for path in (path for path in found if path in saved):
                states.write(found[path], saved[path])
        records = self._script.write(own["counters"])
        streams.Globals.from_stored(own["streams"]).write()
        if self._group.rank >= loaded.ranks:
            streams.fork_globals(self._group.rank)
            for thing in self._things.values():
                states.fork(thing, self._group.rank)
        self._hooks.restored(self._things)
        resized = f", which {loaded.ranks} rank(s) wrote" * (loaded.ranks != self._group.size)
        empty = "; replay buffers start empty" * bool(self._buffers and not own["buffers"])
        kept = f"; the script keeps its {', '.join(records)}" * bool(records)
        self._hooks.summary.say("resumed", f"at step {self.step}, from {loaded.path}{resized}{empty}{kept}")
        self._hooks.resumed(self.step)
        return bool(own["buffers"])

    def _require_same_job(self, path: str) -> None:
        saved, here = self._shared["layout"], states.layout(self._things)
        lines = [
            f"  {name}: {saved.get(name, 'missing')} there, {here.get(name, 'missing')} here\n"
            for name in {**saved, **here}
            if saved.get(name) != here.get(name) and here.get(name) != "lazy"
        ]
        if lines:
            raise CheckpointError(
                f"The checkpoint {path} is of another model:\n{''.join(lines[:_LISTED])}"
                "Give this job its own checkpoint_dir."
            )
        if not is_this_command(self._shared["command"]) and self._state.options.resume != "any":
            raise CheckpointError(
                f"The checkpoint {path} is of another job, `{shown(self._shared['command'])}`. Give this one its "
                "own checkpoint_dir, or set resume='any' (--resume any) to continue that job with this command."
            )

    @staticmethod
    def _own_states(found: Mapping[str, Any]) -> dict[str, Any]:
        return {path: states.read(thing) for path, thing in found.items() if not states.is_shared(thing)}
