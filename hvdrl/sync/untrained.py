"""Finds the state that no optimizer trains and that is still part of the model, and says how it is merged.

The ranks compare their slots now and then, and follow those that differ for some steps. What accumulates is then
averaged at each step. What is replaced at each use, or belongs to an episode, stays each rank's own.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.errors import SyncError
from hvdrl.host import cuda
from hvdrl.sync import local, riders, slots, trends
from hvdrl.sync.coefficients import Coefficients
from hvdrl.sync.riders import Rider, Single
from hvdrl.sync.slots import Kind, Slot
from hvdrl.sync.trends import Evidence, Trend, Verdict

_DENSE, _STRIDE = 128, 17  # A slot is sampled at each of so many steps, and then more rarely.
_EPISODES, _USES = 2, 2000  # Of one environment. The resets of a worker's cannot be seen.
_OF_THE_MODEL = (Kind.REGISTERED, Kind.COEFFICIENT)
"""These are followed whatever they started from, and again each time that the steps have doubled."""
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)


@dataclass
class _Entry:
    name: str
    slot: Slot
    was_equal: bool | None = None
    is_declared: bool = False
    verdict: Verdict = Verdict.UNKNOWN
    trend: Trend | None = None
    since: int = 0
    """The step from which it has been followed."""
    mark: object = None
    has_changed: bool = False
    was_own: bool = False
    start: Tensor | None = None
    """Of one that is merged until it turns out to be reset after all."""
    rider: Single | None = None


class _Report(NamedTuple):
    form: object
    checksum: int
    start: int | None
    is_own: bool
    was_merged: bool
    evidence: Evidence | None
    sources: list[str]


class Untrained:
    """Its entries are under keys that all ranks share."""

    def __init__(self, group: Group, state: JobState) -> None:
        self.coefficients = Coefficients()
        self.following: list[_Entry] = []
        self._group = group
        self._state = state
        self._entries: dict[str, _Entry] = {}
        self._starts: dict[tuple[int, object], int] = {}
        self._resumed: set[str] = set()
        self._rounds = 0
        self._uses: Counter[tuple[int, str]] = Counter()
        self._used = False

    @property
    def merged(self) -> list[str]:
        """The names of what is merged. A resumed job is given them, and so need not find them out again."""
        return sorted(self._resumed | {e.name for e in self._entries.values() if e.verdict is Verdict.MERGED})

    @merged.setter
    def merged(self, names: list[str]) -> None:
        self._resumed = set(names)

    def note_parting(self, things: Mapping[str, Any]) -> None:
        """What differs already is a rank's own setting or data."""
        self._starts = {slot.identity: slot.checksum() for _, slot in slots.plain(things)}

    def environment_used(self, environment: object, method: str) -> None:
        self._uses[id(environment), method] += 1
        if method == "step" and not self._used:
            self._used = True
            for entry in self.following:
                if entry.trend and entry.mark != _mark(entry.slot):
                    entry.trend.acts = True

    def wants_loss(self) -> bool:
        return any(e.slot.kind is Kind.COEFFICIENT and self._is_due(e) for e in self.following)

    def sample(self) -> None:
        """Before a step, when the script has done with its loss."""
        due = list(filter(self._is_due, self.following))
        for entry in due:
            if entry.trend and entry.slot.form():
                entry.trend.sample(self._state.steps, slots.as_tensor(entry.slot.get()), self._used)
            entry.mark = _mark(entry.slot)
        if used := [entry.name for entry in due if entry.slot.kind is Kind.COEFFICIENT]:
            floats = {k: e.slot for k, e in self._entries.items() if e.slot.kind is not Kind.COEFFICIENT}
            self.coefficients.pair(used, floats)
        self._used = self._used and not due

    def review(self, registered: Iterable[tuple[str, Slot]], things: Mapping[str, Any] | None) -> bool:
        """A collective. `things` are those of a new visit. Returns whether there is something new to follow."""
        self._rounds += 1
        self._add([*registered, *self.coefficients.slots()], things)
        declared = local.ids()
        own = {key: self._report(entry, declared) for key, entry in self._entries.items()}
        outlived = any(n >= (_EPISODES if use == "reset" else _USES) for (_, use), n in self._uses.items())
        ranks, outlived_by = zip(
            *self._group.gather("compare the state outside the optimizers", (own, outlived)).values(),
            strict=True,
        )
        followed = set(map(id, self.following))
        entries, self._entries = self._entries, {}
        for key in ranks[0]:
            forms = {reports[key].form if key in reports else None for reports in ranks}
            if len(forms) == 1 and None not in forms:
                self._entries[key] = entries[key]
                entries[key].is_declared = any(reports[key].is_own for reports in ranks)
        for key, entry in self._entries.items():
            self._decide(entry, [reports[key] for reports in ranks], all(outlived_by))
        self.following = [entry for entry in self._entries.values() if entry.trend]
        if any(id(entry) not in followed for entry in self.following):
            self._uses.clear()
            return True
        return False

    def riders(self, sizes: set[int]) -> list[Rider]:
        """For all that is merged. State of those `sizes` goes with written parameters, and so is the leader's."""
        found: list[Rider] = []
        groups: dict[bool, list[Slot]] = {False: [], True: []}
        for entry in self._entries.values():
            slot, holder = entry.slot, entry.slot.holder()
            follows = slots.size(slot.get()) in sizes and not isinstance(holder, _NORMS)
            if entry.verdict is Verdict.MERGED and entry.start is not None:
                entry.rider = Single(slot, follows, entry.start)
                found.append(entry.rider)
            elif entry.verdict is Verdict.MERGED or (
                follows and entry.trend and isinstance(holder, nn.Module)
            ):
                groups[follows].append(slot)
                self._conclude(entry, Verdict.MERGED)
        return found + [
            rider for follow, group in groups.items() for rider in riders.in_groups(group, follow)
        ]

    def own(self) -> set[int]:
        """The modules' tensors, by `id`, that are replaced at each use."""
        return {id(e.slot.get()) for e in self._entries.values() if e.verdict is Verdict.OWN or e.was_own}

    def changing(self) -> set[int]:
        """Those, and the ones that have changed more than once and are still being followed."""
        return self.own() | {id(entry.slot.get()) for entry in self.following if entry.has_changed}

    def take_leaders(self) -> None:
        """A collective, when ranks meet that have missed some reviews. They start again from the leader's values."""
        merged = {k: e for k, e in self._entries.items() if e.verdict is Verdict.MERGED and e.slot.form()}
        own = {key: slots.as_tensor(entry.slot.get()).cpu() for key, entry in merged.items()}
        rounds, values = self._group.broadcast("receive the model's other state", (self._rounds, own))
        for key in values.keys() & merged.keys():
            merged[key].slot.write(values[key])
        self._rounds, self._entries, self.following = rounds, {}, []

    def _add(self, found: list[tuple[str, Slot]], things: Mapping[str, Any] | None) -> None:
        if things is not None:
            found += slots.plain(things)
        present = {slot.identity for _, slot in found}
        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if entry.slot.form()
            and (
                entry.slot.identity in present or (things is None and entry.slot.kind is not Kind.REGISTERED)
            )
        }
        known = {entry.slot.identity for entry in self._entries.values()}
        for name, slot in found:
            if slot.identity not in known:
                known.add(slot.identity)
                self._entries.setdefault(f"{self._rounds}:{name}", _Entry(name, slot))

    def _report(self, entry: _Entry, declared: set[int]) -> _Report:
        slot, trend = entry.slot, entry.trend
        is_own = slot.is_declared(declared) or bool(entry.rider and entry.rider.was_reset)
        is_open = entry.verdict is Verdict.UNKNOWN and not is_own
        return _Report(
            slot.form(),
            slot.checksum() if is_open and not trend else 0,
            self._starts.get(slot.identity),
            is_own,
            entry.name in self._resumed,
            trend.evidence() if trend else None,
            self.coefficients.sources(entry.name) if trend and slot.kind is Kind.COEFFICIENT else [],
        )

    def _decide(self, entry: _Entry, reports: list[_Report], outlived: bool) -> None:
        kind, evidence = entry.slot.kind, [report.evidence for report in reports if report.evidence]
        starts = {report.start for report in reports}
        if entry.was_equal is None and None not in starts:
            entry.was_equal = len(starts) == 1
        if entry.is_declared:
            self._conclude(entry, Verdict.OWN)
        elif (
            entry.verdict is Verdict.OWN
            and kind in _OF_THE_MODEL
            and self._state.steps > 2 * entry.since + _DENSE
        ):
            entry.verdict, entry.since = Verdict.UNKNOWN, self._state.steps
            entry.trend, entry.was_own = Trend(entry.since, slots.as_tensor(entry.slot.get())), True
        elif entry.verdict is not Verdict.UNKNOWN:
            return
        elif any(report.was_merged for report in reports):
            self._conclude(entry, Verdict.MERGED)
        elif evidence:
            entry.has_changed = any(len(found.changes) for found in evidence)
            verdict = trends.judge(kind, evidence, outlived)
            if kind is Kind.COEFFICIENT and verdict is Verdict.MERGED:
                verdict = self._merge_sources(entry, reports, evidence)
            elif verdict is Verdict.MERGED and kind is not Kind.REGISTERED and entry.trend:
                entry.start = None if cuda.is_queued(entry.trend.first) else entry.trend.first
            self._conclude(entry, verdict)
        elif len({report.checksum for report in reports}) == 1:
            entry.was_equal = entry.was_equal is not False
        elif isinstance(entry.slot.holder(), _NORMS):
            self._conclude(entry, Verdict.MERGED)
        elif entry.was_equal or kind in _OF_THE_MODEL:
            entry.trend = Trend(self._state.steps, slots.as_tensor(entry.slot.get()))
            entry.since, entry.mark = self._state.steps, _mark(entry.slot)

    def _merge_sources(self, entry: _Entry, reports: list[_Report], evidence: list[Evidence]) -> Verdict:
        """A coefficient that drifts is merged where the script keeps it. Returns what becomes of the coefficient."""
        keys = [key for key in self._entries if any(key in report.sources for report in reports)]
        sources = [self._entries[key] for key in keys]
        if not sources and trends.surely_drifts(evidence):
            values = ", ".join(f"{found.values[-1, 0]:.4g}" for found in evidence)
            raise SyncError(
                f"The ranks weight their losses differently: {entry.name} has drifted apart, to {values}. hvdrl "
                "cannot find where it is kept, and so cannot merge it. Update it from hvdrl.mean() of each rank's "
                "measurement. If each rank is meant to have its own, pass the number to hvdrl.local()."
            )
        if not any(source.was_equal is False or source.is_declared for source in sources):
            for source in sources:
                self._conclude(source, Verdict.MERGED)
        return Verdict.OWN if sources else Verdict.UNKNOWN

    def _conclude(self, entry: _Entry, verdict: Verdict) -> None:
        if verdict is Verdict.UNKNOWN or verdict is entry.verdict:
            return
        if verdict is Verdict.MERGED:
            log.debug("state: %s accumulates, and is averaged at each step", entry.name)
        elif entry.slot.kind is not Kind.COEFFICIENT and (entry.trend or entry.rider):
            log.debug("state: %s stays each rank's own", entry.name)
        entry.verdict, entry.trend, entry.was_own = verdict, None, False
        self.coefficients.forget(entry.name)

    def _is_due(self, entry: _Entry) -> bool:
        return self._state.steps - entry.since < _DENSE or self._state.steps % _STRIDE == 0


def _mark(slot: Slot) -> object:
    value = slot.get()
    return id(value), value._version if isinstance(value, Tensor) and not value.is_inference() else None
