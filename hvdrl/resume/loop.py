"""One training loop's checkpoints: it resumes at its start, and saves between its steps."""

import json
import math
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from hvdrl.base.objects import not_collecting
from hvdrl.base.state import JobState
from hvdrl.comm import elastic
from hvdrl.comm.group import Group
from hvdrl.errors import CheckpointError, Preempted
from hvdrl.host.workers import Workers
from hvdrl.report.summary import Summary
from hvdrl.resume import blocks, codes, identity, settings, states
from hvdrl.resume.command import command, is_this_command, shown
from hvdrl.resume.contents import NO_FILES, Contents, Named, Outcome
from hvdrl.resume.declared import Declared
from hvdrl.resume.folder import Entry
from hvdrl.resume.logs import Logs, Writes
from hvdrl.resume.replay import Replay
from hvdrl.resume.saved import SHARED, Saved, rank_file
from hvdrl.resume.schedule import Schedule
from hvdrl.resume.script import Notes
from hvdrl.resume.signals import Signals
from hvdrl.resume.storage import CheckpointStorage

_EVERY, _KEEP = "10min", 3
_QUICK_STEP, _STRIDE = 0.02, 8  # Steps this quick look for signals only every so often.
_REHEARSALS = (2, 3, 17)  # The calls of `between_steps` that try whether all can be saved.
_LISTED = 10


class Hooks(NamedTuple):
    """What a loop needs from the rest of the job."""

    start_training: Callable[[], None]
    check: Callable[[], None]
    counters: Callable[[], Mapping[str, Any]]
    """With these, checks fall on the same steps and curves go on, as if the job had never ended."""
    notes: Callable[[], Notes]
    restored: Callable[[Mapping[str, Any], Notes], None]
    """It takes the things that were named, and the `notes`."""
    resumed: Callable[[int], None]
    summary: Summary
    workers: Workers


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
    resized = False
    """Whether another number of ranks wrote the checkpoint."""
    is_own = False
    """Whether it is the script's own loop, and not a library's."""
    replays_steps = False
    """Whether the script runs through the steps that are done. Its own state then comes back at `between_steps`."""
    _lacks_buffers = False

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        """What the checkpoint holds of a library's own files."""
        self.writers: dict[str, Callable[[], bytes]] = {}
        """Makes those files. Every rank calls each."""
        self.extras: dict[str, Any] = {}
        """Things that are saved too, but that a later launch need not have."""
        self.leaves: list[Any] = []
        """The library's objects that are not to be looked into, since it saves them itself."""
        self.settings: dict[str, Any] = {}
        """What the library was given. A checkpoint with other values is of another job."""
        self.callbacks: list[Any] = []
        """The script's, which are saved with all that they hold."""

    def peek(self, name: str, default: Any) -> Any:
        """The saved state of one of the things, before `restore`."""
        return default

    def require_fit(self, named: Mapping[str, Any]) -> None:
        """Raise if the checkpoint is not of these things. `restore` does so too."""

    def restore(self, named: Mapping[str, Any], buffers: Mapping[str, Any] | None = None) -> bool:
        """Name what the loop trains with, and load it. Returns whether the buffers were loaded too."""
        return False

    def starts_anew(self, env: object) -> bool:
        """After `restore`: whether the loop has resumed without this environment's state, and has to reset it."""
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
        declared: Declared,
        writes: Writes,
    ) -> None:
        super().__init__()
        self._group, self._state, self._hooks = group, state, hooks
        self._store, (self._number, self._identity), self._declared = store, place, declared
        journal = store.path / f"appended{self._number}.jsonl"
        self._logs = Logs(writes, journal if group.rank == 0 else None)
        self._contents: Contents | None = None
        self._layout: dict[str, str] = {}
        self._signals = Signals()
        self._previous: Entry | None
        self._previous, is_signed = store.load(self._number) or (None, False)
        self._loaded, self._packs = None, blocks.Packs()
        self._lost: list[Any] | None = []
        if self._previous:
            self._loaded = Saved(self._previous, is_signed or state.options.trust_checkpoints, group.rank)
            self.step, self.files, self._packs = self._previous.step, self._loaded.files, self._loaded.packs
            self._lacks_buffers, self.resized = (
                not self._loaded.own["buffers"],
                self._loaded.ranks != group.size,
            )
        self._saved_step, self._turns = self.step, 0
        self._schedule = Schedule(self._state.options.checkpoint_every or _EVERY, self.step)
        self._countdown, self._stride, self._polled = 1, 1, -math.inf

    def peek(self, name: str, default: Any) -> Any:
        saved = self._loaded
        found = saved and (saved.own["counters"] | saved.own["states"]).get(name)
        return saved.state(found) if saved and found is not None else default

    def require_fit(self, named: Mapping[str, Any]) -> None:
        self._layout = states.layout(dict(pair for each in named.items() for pair in states.unfold(*each)))
        if (saved := self._loaded) is None:
            return
        there, at_start, here = saved.shared["layout"], saved.shared.get("layout_at_start"), self._layout
        self._refuse(
            "another model",
            (
                f"{name}: {there.get(name, 'missing')} there, {here.get(name, 'missing')} here"
                for name in {**there, **here}
                if there.get(name) != here.get(name) and here.get(name) != "lazy" and here != at_start
                if not (name in there and here.get(name) == "present")
            ),
        )
        if not is_this_command(saved.shared["command"]) and self._state.options.resume != "any":
            raise CheckpointError(
                f"The checkpoint {saved.path} is of another job, `{shown(saved.shared['command'])}`. Give this one "
                "its own checkpoint_dir, or set resume='any' (--resume any) to continue that job with this command."
            )

    @not_collecting()
    def restore(self, named: Mapping[str, Any], buffers: Mapping[str, Any] | None = None) -> bool:
        self.require_fit(named)
        self._hooks.start_training()
        extras = self.extras | {"callbacks": self.callbacks}
        given = Named(named, buffers or {}, extras, self.leaves, self.is_own)
        self._contents = contents = Contents(given, self._declared, self._hooks.workers, self._logs)
        self.settings = settings.flattened(self.settings) | contents.script.settings()
        contents.rehearse(self._state.options.checkpoint_buffers)
        if self._loaded:
            self._require_same_job(self._loaded, contents)
            self._load(self._loaded, contents)
        else:
            self._logs.load_state_dict(NO_FILES)
            self._logs.begin()
        every = self._state.options.checkpoint_every or _EVERY
        self._hooks.summary.note(
            "checkpoints", f"{self._store.path}, every {every}{' steps' * isinstance(every, int)}"
        )
        self._schedule.saved(self.step)
        self._signals.catch()
        return self.step > 0 and not self._lacks_buffers

    def starts_anew(self, env: object) -> bool:
        return self._lost is None or any(env is lost for lost in self._lost)

    def between_steps(self, step: int) -> None:
        if self._loaded and self._contents:
            self._load_script(self._loaded, self._contents)
            self._loaded = None
        self._turns += 1
        if self._turns in _REHEARSALS and self._contents:
            self._contents.rehearse(self._state.options.checkpoint_buffers)
        due = self._schedule.due_by_steps(step)
        self._countdown -= 1
        if due or not self._countdown:
            self._agree(step, due)

    def finish(self, step: int) -> None:
        self._agree(step, due=True, finished=True)

    def close(self) -> None:
        self._logs.end()
        self._contents = None
        self._signals.release()

    def _agree(self, step: int, due: bool, finished: bool = False) -> None:
        self._logs.look()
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

    @not_collecting()  # It may make millions of tuples, each of which brings the next collection closer.
    def _save(self, step: int, finished: bool) -> None:
        group, options, wanted = self._group, self._state.options, blocks.Wanted(self._packs.places)
        if self._contents is None:
            raise CheckpointError("An adapter has to call Loop.restore before the loop's first checkpoint.")
        self._hooks.check()  # So that no checkpoint is of ranks that have drifted apart.
        own = self._contents.read(
            wanted, self._hooks.counters(), self._hooks.notes(), options.checkpoint_buffers
        )
        shared = {"step": step, "command": command(), "settings": self.settings}
        shared |= {"layout": states.layout(self._contents.things), "layout_at_start": self._layout}
        common = {name: write() for name, write in self.writers.items()}
        common |= {
            SHARED: json.dumps(shared, indent=1).encode(),
            identity.FILE: self._identity.as_bytes(finished),
        }
        files: dict[str, Iterable[Any]] = {name: [data] for name, data in common.items() if group.rank == 0}
        files[rank_file(group.rank)] = [codes.dumps(own)]
        leaders = group.broadcast("save a checkpoint", wanted.of_tensors if group.rank == 0 else None, True)
        for block in leaders if group.rank else ():
            wanted.new.pop(block, None)
            wanted.old.discard(block)
        pack = f"rank{group.rank}-{os.urandom(6).hex()}{blocks.SUFFIX}"
        again, parts = self._packs.advance(wanted, pack)
        files |= {pack: parts} if wanted.new else {}
        keep = options.keep_last or _KEEP
        self._previous = self._store.save(self._number, step, files, again, self._previous, keep)
        self._saved_step = step
        self._schedule.saved(step)

    def _load(self, saved: Saved, contents: Contents) -> None:
        rank, size = self._group.rank, self._group.size
        outcome = Outcome([], [], {}, 0) if self.replays_steps else self._load_script(saved, contents)
        dropped = outcome.dropped + contents.write_named(saved, rank, size, self._hooks.counters())
        self._hooks.restored(contents.things | contents.base.roots, outcome.notes)
        self._lost = None if saved.format == 1 else outcome.lost
        self._loaded = saved if self.replays_steps else None
        for buffer in contents.buffers.values() if self._lost is None or (self._lost and self.is_own) else ():
            if isinstance(buffer, Replay):
                buffer.cut()
        for env in outcome.lost if self.is_own else ():
            env.reset()
        own = outcome.gone, [_name_of(env) for env in outcome.lost], dropped
        gone, lost, counts = zip(*self._group.gather("resume", own, True).values(), strict=True)
        remarks = {
            f", which {saved.ranks} rank(s) wrote": saved.ranks != size,
            "; replay buffers start empty": contents.buffers and self._lacks_buffers,
            f"; the oldest {sum(counts)} transitions have no room": sum(counts),
            f"; episodes start anew, since {_listed(lost)} cannot be saved": any(lost),
            "; episodes start anew, since format 1 holds no environment": saved.format == 1
            and not self.is_own,
            f"; the script no longer has {_listed(gone)}": any(gone),
        }
        text = f"at step {self.step}, from {saved.path}" + "".join(text for text in remarks if remarks[text])
        if saved.ranks > size:
            text += f"; it stays as {self._store.preserve(saved.path, saved.ranks).name}"
        self._hooks.summary.say("resumed", text)
        self._hooks.resumed(self.step)

    def _load_script(self, saved: Saved, contents: Contents) -> Outcome:
        outcome = contents.write_script(saved, self._group.rank, self._group.size, self.callbacks)
        self._logs.begin()
        return outcome

    def _require_same_job(self, saved: Saved, contents: Contents) -> None:
        """A collective."""
        lines = list(contents.misfits(saved))
        self._refuse(
            "another model", next(filter(None, self._group.gather("resume", lines, True).values()), ())
        )
        growth = self._group.size / saved.ranks
        is_retuned = growth != 1 and (self._state.options.sooner or self._state.options.splits)
        if self._state.options.resume != "any" and not is_retuned:
            lines = list(settings.differences(saved.shared.get("settings", {}), self.settings, growth))
            advice = ", or set resume='any' (--resume any) to continue that job with these settings"
            self._refuse("a job with other settings", self._group.broadcast("resume", lines, True), advice)

    def _refuse(self, what: str, lines: Iterable[str], advice: str = "") -> None:
        if found := [f"  {line}\n" for line in lines][:_LISTED]:
            raise CheckpointError(
                f"The checkpoint {self._loaded and self._loaded.path} is of {what}:\n{''.join(found)}"
                f"Give this job its own checkpoint_dir{advice}."
            )


def _name_of(env: Any) -> str:
    return str(
        getattr(getattr(env, "spec", None), "id", None) or f"the simulator in the {type(env).__name__}"
    )


def _listed(ranks: Iterable[list[str]]) -> str:
    names = list(dict.fromkeys(name for own in ranks for name in own))
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
