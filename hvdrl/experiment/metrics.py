"""Chooses what a report compares."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from hvdrl.errors import HvdrlError
from hvdrl.experiment.chains import Chain, Curves
from hvdrl.report.names import spellings

_POOLED = "hvdrl/episode_return"
# From the most telling kind of return to the least.
_RETURNS = (
    r"(eval|test).*(return|reward|score)|^(environment|evaluation)$",
    r"^(?!hvdrl/).*(return|reward|score|rew_mean)",
    f"^{_POOLED}$",
)
_BESIDE = (
    r"^hvdrl/(phase|noise)|^system/|(\b|_)(std\w*|var|loss|error|len|length|min|max|scale|coef|time)(\b|_)"
)
_EARLIER, _LATER = r"offline|pre.?train", r"online|fine.?tun"
_MOST, _LISTED = 8, 30


class Metric(NamedTuple):
    """One curve, which may have another name in each phase."""

    parts: tuple[str, ...]
    sign: int = 1
    """It is -1 if less is better."""

    @property
    def name(self) -> str:
        return "+".join(self.parts)


def named(chains: Sequence[Chain], wanted: str) -> Metric:
    """From a name, `offline+online`, or either behind `min:` or `max:`."""
    direction, colon, rest = (part.strip() for part in wanted.partition(":"))
    if colon and direction.lower() in ("min", "max") and not _find(chains, wanted):
        return named(chains, rest)._replace(sign=-1 if direction.lower() == "min" else 1)
    parts = [wanted] if _find(chains, wanted) else [part.strip() for part in wanted.split("+")]
    for part in (part for part in parts if not _find(chains, part)):
        near = difflib.get_close_matches(part, _known(chains), 1)
        hint = f"Did you mean {near[0]!r}?" if near else _listed(chains)
        raise HvdrlError(f"No run has the metric {part!r}. {hint}")
    return Metric(tuple(_find(chains, part) for part in parts))


def several(chains: Sequence[Chain], wanted: Sequence[str]) -> list[Metric]:
    """Each text is a metric, or else several with commas between them."""
    texts = [part for text in wanted for part in ([text] if _find(chains, text) else re.split("[,;]", text))]
    return list(dict.fromkeys(named(chains, text.strip()) for text in texts if text.strip()))


def returns(chains: Sequence[Chain], curves: Curves) -> tuple[list[Metric], list[str]]:
    """Each metric that looks like a return, evaluations first, and a note if there are too many."""
    declared = {key.removeprefix("hvdrl.return.") for c in chains for run in c.runs for key in run.params}
    kinds = {}
    for name in _known(chains):
        fitting = [kind for kind, pattern in enumerate(_RETURNS) if re.search(pattern, name, re.IGNORECASE)]
        if name in declared and any(chain.param(f"hvdrl.return.{name}") for chain in chains):
            kinds[name] = 0
        elif fitting and not re.search(_BESIDE, name, re.IGNORECASE):
            kinds[name] = fitting[0]
    if not kinds:
        raise HvdrlError(f"No metric looks like a return, so give --metric. {_listed(chains)}")
    names = sorted(kinds, key=kinds.__getitem__)
    if names[-1] == _POOLED and any(
        _ends(chains, curves, name) == _ends(chains, curves, _POOLED) for name in names[:-1][:_MOST]
    ):
        del names[-1]  # In one process it only repeats the library's own.
    names, others = names[:_MOST], names[_MOST:]
    successors = {}
    for name in names:
        later = [other for other in names if other != name and _follows(chains, curves, name, other)]
        later = [other for other in later if kinds[other] == kinds[later[0]]]
        alike = [other for other in later if _without_phase(other) == _without_phase(name)] or later
        if len(alike) == 1:
            successors[name] = alike[0]
    found = [
        Metric((name, successors[name]) if name in successors else (name,))
        for name in names
        if name in successors or name not in successors.values()
    ]
    note = f"{len(others)} more metrics look like returns, such as {''.join(others[:1])}. Name them with --metric."
    return found, [note] * bool(others)


def _ends(chains: Sequence[Chain], curves: Curves, name: str) -> list[str | None]:
    return [
        found and f"{found.curve.values[-1]:.5g}"
        for found in (curves.trace(chain, [name]) for chain in chains)
    ]


def _follows(chains: Sequence[Chain], curves: Curves, first: str, second: str) -> bool:
    """Whether one curve ends before the other begins, in every run that has both."""
    by_name = re.search(_EARLIER, first, re.IGNORECASE) and re.search(_LATER, second, re.IGNORECASE)
    both = False
    for chain in chains:
        if (a := curves.trace(chain, [first])) and (b := curves.trace(chain, [second])):
            end, start = a.curve.seconds[-1], b.curve.seconds[0]
            in_steps = len(a.curve.steps) > 1 < len(b.curve.steps) and a.curve.steps[-1] < b.curve.steps[0]
            if not (end <= curves.online_at(chain) <= start or (end <= start and (by_name or in_steps))):
                return False
            both = True
    return both


def _without_phase(name: str) -> str:
    return re.sub(f"(?i)({_EARLIER}|{_LATER})[a-z]*", "", name)


def _find(chains: Sequence[Chain], name: str) -> str:
    """The name to look for in each run, or nothing. Letter case counts only where it has to."""
    if any(chain.has(name) for chain in chains):
        return name
    alike = [known for known in _known(chains) if known.lower() == spellings(name)[1].lower()]
    return alike[0] if len(alike) == 1 else ""


def _known(chains: Sequence[Chain]) -> list[str]:
    return sorted({name for chain in chains for run in chain.runs for name in run.metrics})


def _listed(chains: Sequence[Chain]) -> str:
    own = [name for name in _known(chains) if not name.startswith(("hvdrl/", "system/"))] or _known(chains)
    return f"They have: {', '.join(own[:_LISTED])}." if own else "They have none; hvdrl.log() records one."
