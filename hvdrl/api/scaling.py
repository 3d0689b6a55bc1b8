"""What a loop of the script's own needs for `sooner`. Without that option, and in one process, they change nothing."""

import math
from collections.abc import Callable
from typing import Any

from hvdrl.base.frames import call_site
from hvdrl.data import pace
from hvdrl.data.pace import Change, Pace
from hvdrl.host.placement import placement
from hvdrl.job import open_jobs
from hvdrl.options import Options


def scale_count(steps: int) -> int:
    """This rank's share of a number of steps, rounded up: a length, a warm-up, an interval or a capacity."""
    if not math.isfinite(steps) or steps != int(steps):
        raise ValueError(f"scale_count() takes a whole number of steps, not {steps!r}.")
    return _scaled("count", steps, lambda factor, _: pace.count(steps, factor))


def scale_rate(rate: float, on_policy: bool = False) -> float:
    """The learning rate for steps that each stand for N. Pass `on_policy=True` for PPO and its kind."""
    if not rate >= 0:
        raise ValueError(f"scale_rate() takes a learning rate of 0 or more, not {rate!r}.")
    return _scaled("rate", rate, lambda factor, options: rate * pace.rate_factor(options, factor, on_policy))


def scale_tau(tau: float) -> float:
    """The share by which a target network moves in one update, so that it moves as far as in N."""
    if not 0 <= tau <= 1:
        raise ValueError(f"scale_tau() takes a share between 0 and 1, such as 0.005, not {tau!r}.")
    return _scaled("tau", tau, lambda factor, _: pace.tau(tau, factor))


def _scaled(kind: str, before: Any, rule: Callable[[int, Options], Any]) -> Any:
    job = open_jobs.current()
    options = job.state.options if job else Options.from_environment()
    factor = job.pace.factor if job else placement().size if options.sooner else 1
    after = rule(factor, options) if factor > 1 else before
    after = pace.Scaled(after) if factor > 1 and type(after) is int and after <= 256 else after
    change = Change(f"{kind} {before:g} at {call_site(short=True)}", before, after, factor, kind == "rate")
    if job:
        job.pace.note(change)
    if not (job and job.automatic) and placement().size > 1 and change not in Pace.early:
        Pace.early.append(change)
    return after
