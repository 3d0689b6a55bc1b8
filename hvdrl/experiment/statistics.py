"""Scores over runs and tasks, after Agarwal et al., "Deep RL at the edge of the statistical precipice".

The estimates are theirs. Their percentile bootstrap covers too little with few runs, so the intervals are wider.
Each function takes an array for each task, whose last axis is its runs, and gives every task the same weight.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 10_000
_FEWEST_RUNS, _FEWEST_PER_TASK = 5, 3
CURVE_POINTS = 100
_CURVE_RESAMPLES = 1000
_TAIL = 0.025


class Estimate(NamedTuple):
    """With the ends of its 95% interval, which are NaN if there are too few runs. For a curve each is an array."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def has_interval(counts: Sequence[int]) -> bool:
    """Whether so many runs in each task say enough about their spread."""
    return min(counts) >= _FEWEST_PER_TASK and sum(counts) >= _FEWEST_RUNS


def estimate(tasks: Sequence[np.ndarray], whole_runs: bool = True, resamples: int = RESAMPLES) -> Estimate:
    """The interquartile mean. Its interval holds both an expanded bootstrap's and Tukey and McLaughlin's t interval.

    With `whole_runs` the two quarters are rounded down, as is usual. That needs equally many runs in each task.
    """
    counts = [runs.shape[-1] for runs in tasks]
    unit = float(math.lcm(*counts))
    weights = np.repeat([unit / count for count in counts], counts)
    cut = sum(counts) // 4 if whole_runs and len(set(counts)) == 1 else weights.sum() / 4
    chance = np.random.default_rng(0)
    drawn = (
        np.hstack([chance.multinomial(count, [1 / count] * count, resamples) for count in counts]) * weights
    )
    pooled = np.concatenate(tasks, -1)
    found, tail = [], _expanded_tail(counts) if has_interval(counts) else np.nan
    for scores in pooled.reshape(-1, sum(counts)):
        value, low, high = _middle(scores, weights, cut), np.nan, np.nan
        if has_interval(counts):
            low, high = np.quantile(_middle(scores, drawn, cut), [tail, 1 - tail])
            reach = _reach(scores, weights, cut, counts)
            low, high = min(low, value - reach), max(high, value + reach)
        found.append((value, low, high))
    return Estimate(*np.array(found).T.reshape(3, *pooled.shape[:-1]))


def improvement(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of the first beats one of the second on a random task. A tie counts as a half.

    The interval is Newcombe's score interval, which has a width even if one side always wins.
    """
    pairs = list(zip(first, second, strict=True))
    value = np.mean([(np.sign(a[:, None] - b).mean() + 1) / 2 for a, b in pairs])
    p = np.linspace(0, 1, 10_001)
    shape = (1 - p) / (2 - p) + p / (1 + p)
    parts = [(1 + ((len(a) + len(b)) / 2 - 1) * shape) / (len(a) * len(b)) for a, b in pairs]
    error = np.sqrt(p * (1 - p) * np.sum(parts, 0)) / len(pairs)
    fitting = p[np.abs(p - value) <= stats.norm.isf(_TAIL) * error]
    return Estimate(value, fitting.min(initial=value), fitting.max(initial=value))


def profile(tasks: Sequence[np.ndarray], thresholds: np.ndarray) -> Estimate:
    """The share of runs that score above each threshold, with Clopper and Pearson's interval."""
    share = np.mean([(runs > thresholds[:, None]).mean(1) for runs in tasks], 0)
    count = len(tasks) ** 2 / sum(1 / len(runs) for runs in tasks)
    above, below = share * count, (1 - share) * count
    low, high = stats.beta.ppf(_TAIL, above, below + 1), stats.beta.isf(_TAIL, above + 1, below)
    return Estimate(share, np.nan_to_num(low, nan=0), np.nan_to_num(high, nan=1))


def band(
    tasks: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]], whole_runs: bool = True
) -> tuple[np.ndarray, Estimate] | None:
    """From each run's places and values, over the stretch that all runs cover. None if there is no such stretch."""
    curves = [curve for runs in tasks for curve in runs]
    first, last = max(places[0] for places, _ in curves), min(places[-1] for places, _ in curves)
    if first > last:
        return None
    grid = np.unique(np.concatenate([places[(places >= first) & (places <= last)] for places, _ in curves]))
    grid = grid if len(grid) <= CURVE_POINTS else np.linspace(first, last, CURVE_POINTS)
    aligned = [np.stack([on_grid(grid, *curve) for curve in runs], -1) for runs in tasks]
    return grid, estimate(aligned, whole_runs, _CURVE_RESAMPLES)


def on_grid(grid: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the points that are nearest to each place, or else the line between two points."""
    inside = (places >= grid[0]) & (places <= grid[-1])
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, places[inside])
    counts = np.bincount(nearest, minlength=len(grid))
    means = np.bincount(nearest, values[inside], len(grid)) / np.maximum(counts, 1)
    return np.where(counts > 1, means, np.interp(grid, places, values))


def _expanded_tail(counts: Sequence[int]) -> float:
    """Hesterberg's correction: few runs understate their spread, and leave it uncertain."""
    freedom = sum(counts) - len(counts)
    return float(stats.norm.sf(math.sqrt(sum(counts) / freedom) * stats.t.isf(_TAIL, freedom)))


def _kept(weights: np.ndarray, cut: float) -> np.ndarray:
    """What is left of each weight once `cut` is taken from both ends."""
    ends = np.cumsum(weights, -1)
    return np.diff(np.clip(ends, cut, ends[..., -1:] - cut), prepend=cut)


def _middle(scores: np.ndarray, weights: np.ndarray, cut: float) -> np.ndarray:
    order = np.argsort(scores)
    kept = _kept(weights[..., order], cut)
    return np.asarray((kept * scores[order]).sum(-1) / kept.sum(-1))


def _reach(scores: np.ndarray, weights: np.ndarray, cut: float, counts: Sequence[int]) -> float:
    """Half the t interval, from each task's winsorised variance, with Satterthwaite's degrees of freedom."""
    order = np.argsort(scores)
    inner = scores[order][_kept(weights[order], cut) > 0]
    tasks = np.split(np.clip(scores, inner[0], inner[-1]), np.cumsum(counts)[:-1])
    share = 1 - 2 * cut / weights.sum()
    parts = np.array([runs.var(ddof=1) / len(runs) for runs in tasks]) / (share * len(tasks)) ** 2
    if not parts.any():
        return 0.0
    freedom = 1 / np.sum((parts / parts.sum()) ** 2 / np.maximum(np.array(counts) * share - 1, 1))
    return float(stats.t.isf(_TAIL, freedom) * np.sqrt(parts.sum()))
