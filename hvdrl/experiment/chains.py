"""What a report counts as one run, and its curve through all phases."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvdrl.report.history import PARENT, Curve, Found, History
from hvdrl.report.names import ONLINE, PHASE, spellings
from hvdrl.report.parent import TRIAL


class Chain(NamedTuple):
    """An MLflow run, and those after it whose models have started from its weights."""

    runs: list[Found]
    name: str

    @property
    def finished(self) -> bool:
        return all(run.status == "FINISHED" for run in self.runs)

    @property
    def resumed(self) -> bool:
        return any(run.resumed for run in self.runs)

    @property
    def trial(self) -> str | None:
        return self.runs[0].tags.get(TRIAL)

    def param(self, key: str) -> str:
        return next((run.params[key] for run in self.runs if key in run.params), "")

    def has(self, metric: str) -> bool:
        return any(key_of(run, metric) for run in self.runs)


class Change(NamedTuple):
    """Where another phase begins."""

    step: float
    seconds: float
    name: str


class Trace(NamedTuple):
    """A chain's curve."""

    chain: Chain
    curve: Curve
    changes: list[Change]


def key_of(run: Found, metric: str) -> str | None:
    """Of a name as it was logged, or as MLflow spells it."""
    return next((key for key in (metric, *spellings(metric)) if key in run.metrics), None)


def chains(runs: Sequence[Found]) -> list[Chain]:
    """From runs in the order of their starts. A parent is none."""
    by_id, parents = {run.id: run for run in runs}, {run.tags.get(PARENT) for run in runs}
    families: dict[str, list[list[Found]]] = defaultdict(list)
    for run in (run for run in runs if run.id not in parents):
        family = families[run.tags.get(PARENT, run.id)]
        family[-1].append(run) if family and "hvdrl.continues" in run.params else family.append([run])
    found = []
    for key, family in families.items():
        trial = f"{by_id[key].name} " if key in by_id and key in parents and TRIAL in by_id[key].tags else ""
        found += [Chain(each, trial + "+".join(run.name for run in each)) for each in family]
    return found


class Curves:
    """Reads each metric once."""

    def __init__(self, history: History, chosen: Sequence[Chain]) -> None:
        self._history, self._runs = history, [run for chain in chosen for run in chain.runs]
        self._read: dict[str, dict[str, Curve]] = {}

    def of(self, run: Found, metric: str) -> Curve | None:
        if metric not in self._read:
            wanted = [(each, key) for each in self._runs if (key := key_of(each, metric))]
            curves = zip(wanted, self._history.curves(wanted), strict=True)
            self._read[metric] = {each.id: curve for (each, _), curve in curves if len(curve.steps)}
        return self._read[metric].get(run.id)

    def trace(self, chain: Chain, metrics: Sequence[str]) -> Trace | None:
        """The metrics follow each other. One whose steps start over goes on from the end of the one before."""
        pieces: list[Curve] = []
        changes: dict[float, str] = {}
        earlier = chain.runs[0]
        for run, metric in ((run, metric) for run in chain.runs for metric in metrics):
            if (curve := self.of(run, metric)) is None:
                continue
            end = pieces[-1].steps[-1] if pieces else 0
            shift = end if pieces and (run is not earlier or curve.steps[0] < end) else 0
            earlier = run
            marks = {step + shift: name for step, name in self._marks(run, metric, curve).items()}
            if pieces and not any(end <= step <= curve.steps[0] + shift for step in marks):
                marks[end] = ""
            changes |= {step: name or changes.get(step, "") for step, name in marks.items()}
            delay = (run.began - chain.runs[0].began) / 1000
            pieces.append(Curve(curve.steps + shift, curve.seconds + delay, curve.values))
        if not pieces:
            return None
        steps, seconds, values = (np.concatenate([piece[part] for piece in pieces]) for part in range(3))
        inside = sorted(
            (step, name) for step, name in changes.items() if step and steps[0] <= step < steps[-1]
        )
        found = [Change(step, float(np.interp(step, steps, seconds)), name) for step, name in inside]
        return Trace(chain, Curve(steps, seconds, values), found)

    def online_at(self, chain: Chain) -> float:
        """The second at which an adapter has noted the first online loop, or NaN."""
        loops = self.trace(chain, [ONLINE])
        return next(iter(loops.curve.seconds[loops.curve.values == 1]), np.nan) if loops else np.nan

    def _marks(self, run: Found, metric: str, curve: Curve) -> dict[float, str]:
        marks = dict.fromkeys(curve.restarts, "")
        for name in (PHASE, f"{PHASE}/{metric}"):
            marks |= dict.fromkeys(found.steps, "") if (found := self.of(run, name)) else {}
        if loops := self.of(run, ONLINE):
            first = np.append(True, loops.values[1:] != loops.values[:-1])
            names = np.where(loops.values[first], "online", "offline").tolist()
            marks |= zip(loops.steps[first], names, strict=True)
        return marks
