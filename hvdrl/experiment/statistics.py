"""The interquartile mean and its interval, after Agarwal et al., "Deep RL at the edge of the statistical precipice"."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 10_000
_CURVE_RESAMPLES, _CURVE_POINTS = 1000, 100


class Estimate(NamedTuple):
    """With the ends of its 95% interval. For a curve each is an array."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(tasks: Sequence[np.ndarray], resamples: int = RESAMPLES) -> Estimate:
    """Each task has an array whose last axis is its runs. Runs are drawn again within each task, and then pooled."""
    lone = [runs for runs in tasks if runs.shape[-1] == 1]
    several = [runs for runs in tasks if runs.shape[-1] > 1]

    def middle(*drawn: np.ndarray, axis: int = -1) -> np.ndarray:
        shape = drawn[0].shape[:-1] if drawn else lone[0].shape[:-1]
        fixed = [
            np.broadcast_to(runs.reshape(runs.shape + (1,) * (len(shape) + 1 - runs.ndim)), (*shape, 1))
            for runs in lone
        ]
        return np.asarray(stats.trim_mean(np.concatenate([*drawn, *fixed], axis), 0.25, axis))

    value = middle(*several)
    if not several:
        return Estimate(value, value * np.nan, value * np.nan)
    found = stats.bootstrap(
        several, middle, n_resamples=resamples, batch=250, axis=-1, method="percentile", random_state=0
    )
    return Estimate(value, *found.confidence_interval)


def band(tasks: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]]) -> tuple[np.ndarray, Estimate] | None:
    """From each run's places and values, over the stretch that all runs cover. None if there is no such stretch."""
    curves = [curve for runs in tasks for curve in runs]
    first, last = max(places[0] for places, _ in curves), min(places[-1] for places, _ in curves)
    if first > last:
        return None
    grid = np.unique(np.concatenate([places[(places >= first) & (places <= last)] for places, _ in curves]))
    grid = grid if len(grid) <= _CURVE_POINTS else np.linspace(first, last, _CURVE_POINTS)
    aligned = [np.stack([_on_grid(grid, *curve) for curve in runs], -1) for runs in tasks]
    return grid, estimate(aligned, _CURVE_RESAMPLES)


def _on_grid(grid: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the points that are nearest to each place, or else the line between two points."""
    inside = (places >= grid[0]) & (places <= grid[-1])
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, places[inside])
    counts = np.bincount(nearest, minlength=len(grid))
    means = np.bincount(nearest, values[inside], len(grid)) / np.maximum(counts, 1)
    return np.where(counts > 1, means, np.interp(grid, places, values))
