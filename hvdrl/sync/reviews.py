"""Keeps the model one where no optimizer does: it says when the ranks compare that state, and merges it in between.

A review comes at steps 1, 2, 4, 8 and so on after anything new, at each replica check, and when a rank asks for one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from hvdrl.base.objects import not_collecting
from hvdrl.base.state import JobState
from hvdrl.comm.lockstep import Lockstep
from hvdrl.sync import riders, slots
from hvdrl.sync.replicas import Replicas
from hvdrl.sync.riders import Riders
from hvdrl.sync.untrained import Untrained
from hvdrl.sync.walk import stack_roots, visit
from hvdrl.sync.writes import Writes

STALE, WRITTEN = 4, 8
"""Flags in a header: what rides is not what was agreed; the script has written a trained parameter."""
_LAST = 512
_LEAD = 4  # Steps before a review whose losses are looked at, since several optimizers may take turns.


class Reviews:
    """Only a job that `looks` at the script finds state outside its modules."""

    def __init__(self, lockstep: Lockstep, state: JobState, replicas: Replicas, looks: bool) -> None:
        self.untrained = Untrained(lockstep, state)
        self.writes = Writes(lockstep, state)
        self.on_review: Callable[[Mapping[str, Any]], None] = lambda things: None
        """Called after each, with what a visit has found, if there was one."""
        self._lockstep = lockstep
        self._state = state
        self._replicas = replicas
        self._looks = looks
        self._riders = Riders()
        self._asked = 0
        self._is_held_back = False
        self._origin = self._due = self._walk_origin = self._walk_due = 0
        self._sampled_at = self._carried_at = self._leader = -1

    def note_loss(self, loss: Any) -> None:
        steps, every = self._state.steps, self._state.options.check_every
        is_near = 0 <= self._due - steps < _LEAD or (every > _LEAD and -(steps + 1) % every < _LEAD)
        if self._looks and (is_near or (self.untrained.following and self.untrained.wants_loss())):
            self.untrained.coefficients.note(loss)

    def depart(self, params: Sequence[Any]) -> tuple[list[Tensor], int]:
        """Before the sum of these parameters' gradients. Returns what is to be summed too, and this rank's flags."""
        flags = WRITTEN if self.writes.have_happened(params) else 0
        if not self._riders.wires or self._carried_at == self._state.steps:
            return [], flags
        self._leader = self._lockstep.leader
        is_loaded = not self._is_held_back and self._riders.load(self._lockstep.leads)
        return self._riders.wires, flags if is_loaded else flags | STALE

    def arrive(self, carried: bool, flags: int, ranks: int) -> None:
        """After it, with the flags of all ranks."""
        self._asked |= flags & (STALE | WRITTEN)
        if carried and not self._asked and self._leader == self._lockstep.leader:
            self._riders.store(ranks)
            self._carried_at = self._state.steps

    def carry(self) -> None:
        """A collective, where no sum of gradients takes the riders along."""
        wires, flags = self.depart(())
        if wires:
            rows = self._lockstep.sum(
                "merge the model's other state", lambda: wires, True, (flags, 0, 0)
            ).notes
            self.arrive(True, max(row[0] for row in rows), len(rows))

    def restart(self) -> None:
        """The next step will be reviewed, as the first of a new optimizer is."""
        self._origin = self._due = self._walk_origin = self._walk_due = self._state.steps

    def before_step(self, things: Mapping[str, Any] | None, age: int) -> None:
        """A collective, though most steps need none. `things` are those of a visit that has just been made.

        Workers are asked by the `age` of the newest optimizer alone, which is the same in a job that has resumed.
        """
        steps = self._state.steps
        if self.untrained.following and self._sampled_at != steps:
            self._sampled_at = steps
            self.untrained.sample()
        if things is not None:
            self.restart()
        if self._asked or 0 <= self._due <= steps:
            self._review(things, at_check=False)
        if age < _LAST and not age & (age + 1) and self._replicas.statistics.has_remotes:
            self._replicas.statistics.merge()

    def at_check(self, ending: bool) -> None:
        """A collective. Afterwards the trained parameters are equal, and so is all that accumulates."""
        self._review(None, at_check=True, may_walk=not ending)

    def hold_back(self) -> None:
        """The script has declared something local, which must not ride again before a review has seen that."""
        self._is_held_back = True

    def take_leaders(self) -> None:
        """A collective, after ranks took different numbers of steps."""
        self._replicas.statistics.merge()
        self._replicas.take_leaders()
        self.untrained.take_leaders()
        self.writes.forget()
        self._replicas.statistics.stop_riding()
        self._riders, self._asked = Riders(), 0

    @not_collecting()  # What the ranks have agreed to merge must not vanish on one before it has its rider.
    def _review(self, things: Mapping[str, Any] | None, at_check: bool, may_walk: bool = True) -> None:
        steps, replicas, untrained = self._state.steps, self._replicas, self.untrained
        shown, self._asked = bool(self._asked & WRITTEN), 0
        trained = replicas.trained()
        if written := self.writes.compare(trained, shown, at_check):
            self._state.note("written", "parameters that the script has written got rank 0's values")
            replicas.take_leaders(but=untrained.own())
        sizes = set(self.writes.sizes(written))
        if things is None and self._looks and may_walk and steps >= self._walk_due:
            things = visit(stack_roots())
        if things is not None and self._looks:
            self._walk_due = 2 * steps - self._walk_origin + 1
            replicas.statistics.track(things)
        replicas.statistics.track_modules(replicas.named_modules())
        registered = slots.registered(replicas.named_modules(), set(map(id, trained.values())))
        if untrained.review(registered, things if self._looks else None) or written:
            self._origin = steps
        replicas.statistics.merge(sizes, in_workers=at_check)
        self._choose_riders(sizes)
        self._carried_at, self._is_held_back = -1, False
        self.carry()
        if written:
            self._choose_riders(set(self.writes.sizes(())))
        if at_check:  # The step that follows has its own changes to merge.
            self._carried_at = -1
        age = 1 << (steps - self._origin + 1).bit_length()
        self._due = self._origin + age - 1 if age <= _LAST else -1
        self.on_review(things or {})

    def _choose_riders(self, sizes: set[int]) -> None:
        self._riders = Riders(
            [
                *riders.in_groups(list(self.writes.regular.values()), follow=True),
                *self.untrained.riders(sizes),
                *self._replicas.statistics.riders(sizes),
            ]
        )
