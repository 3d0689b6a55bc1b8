"""The lines that end a job: its time and rate, where the time went, and how many ranks it can use."""

from collections.abc import Mapping
from typing import NamedTuple

from hvdrl.report.speed import Spent

_NOTABLE = 0.25  # Of the ranks' time.


class Scale(NamedTuple):
    """A gradient noise scale, in units of a rank's batch."""

    value: float
    is_bound: bool


def lines(spent: Spent, ranks: int, checks: int, scales: Mapping[str, Scale]) -> dict[str, str]:
    """By topic. There are none if the job has been too short to time."""
    if not spent.updates or not spent.seconds:
        return {}
    done = f"{spent.updates:,} update{'s' * (spent.updates > 1)} in {_duration(spent.seconds)}"
    done += f", {_round(spent.updates / spent.seconds)} a second"
    if spent.samples:
        done += f", on {_round(spent.samples / spent.seconds)} samples a second"
    if ranks == 1:
        return {"done": done}
    return {
        "done": done,
        "one model": f"the {ranks} ranks had equal trained parameters and optimizer state after "
        f"{'each of ' * (checks > 1)}{checks} check{'s' * (checks > 1)}",
        "time": _time(spent),
        "more ranks": _room(ranks, scales),
    }


def steps_saved(scale: float, ranks: int) -> float:
    """By what factor that many ranks can cut the number of steps, at best."""
    return (1 + scale) / (1 + scale / ranks)


def _time(spent: Spent) -> str:
    whole = spent.seconds * len(spent.waiting)
    talking, waiting = spent.communicating / whole, sum(spent.waiting.values()) / whole
    text = f"{1 - talking - waiting:.0%} working, {talking:.0%} communicating, {waiting:.0%} waiting"
    if talking > _NOTABLE:
        return f"{text}. The steps are too short for this link: raise the batch size, or use fewer ranks"
    if waiting > _NOTABLE:
        slowest = min(spent.waiting, key=spent.waiting.__getitem__)
        return f"{text}, most of all for rank {slowest}. Look at its evaluations, environments and share of the cores"
    return text


def _room(ranks: int, scales: Mapping[str, Scale]) -> str:
    if not scales:
        return "the job was too short to measure how many it can use"
    name, (scale, is_bound) = min(scales.items(), key=lambda entry: entry[1].value)
    most = max(1, round(scale))
    text = (
        f"the noise in the gradients of {name} leaves room for {'at least' if is_bound else 'about'} {most:,}"
    )
    if most >= ranks or is_bound:
        return f"{text}, so {ranks} can cut the steps by up to {steps_saved(scale, ranks):.1f} times"
    return f"{text}, so {ranks} add little: run seeds side by side, or give each rank a smaller batch"


def _round(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    return f"{_round(seconds / size)} {unit}"
