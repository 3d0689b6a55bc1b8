"""Time and steps to a fixed return: one rank, one rank retuned, N ranks plain, and N ranks under `sooner`."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, launched
from hvdrl.benchmarks.sooner_tasks import TASKS, Trial, stops_early
from hvdrl.data.shards import partition

RESULTS = Path("hvdrl-bench-sooner.jsonl")
_COUNTED = (4, 8)  # Their steps are counted even where they have to share cores.
_FINAL = 3  # The last points of a curve, whose mean is its final return.
_HOURS = 6

Results = dict[Trial, dict[str, Any]]


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    """`rounds` is the number of seeds. Trials that `RESULTS` holds are not run again."""
    path = RESULTS.resolve()
    print(
        f"Each result is added to {path}. Run the same command to go on, or delete it to start anew.",
        file=sys.stderr,
    )
    for trials in plan(ranks, rounds):
        if missing := [trial for trial in trials if trial not in read(path)]:
            count = missing[0].ranks
            (line,) = commands("horovodrun" if count > 1 else "python", count, "sooner_tasks")
            parts = _dealt(missing, ranks) if count == 1 else [missing]
            lines = [[*line, json.dumps(part), str(path)] for part in parts]
            with launched(lines, {"OMP_NUM_THREADS": "1"}) as launch:
                launch.wait(_HOURS * 3600)
    results = {trial: found for trial, found in read(path).items() if trial.seed < rounds}
    show(results)
    if plots:
        _plot(results, ranks, plots / "sooner.png")


def plan(ranks: int, seeds: int) -> Iterator[list[Trial]]:
    """The trials of each launch. Those that are timed against each other alternate."""
    for seed in range(seeds):
        for count, factors in [(1, (1, ranks)), (ranks, (ranks, 1))][:: -1 if seed % 2 else 1]:
            yield [Trial(task, seed, count, factor) for task in TASKS for factor in factors]
    for factor in (factor for factor in _COUNTED if factor != ranks):
        for count in (factor, 1):
            yield [Trial(task, seed, count, factor) for task in TASKS for seed in range(seeds)]


def _dealt(trials: list[Trial], cores: int) -> list[list[Trial]]:
    """Trials of one rank run side by side, so that as many cores are busy as under the ranks."""
    parts = partition([TASKS[trial.task].weight / trial.factor for trial in trials], cores)
    return [[trials[index] for index in part] for part in parts if part]


def read(path: Path) -> Results:
    """A last line that an interruption has cut short is removed."""
    text = path.read_text() if path.exists() else ""
    whole = text[: text.rfind("\n") + 1]
    if whole != text:
        path.write_text(whole)
    found = map(json.loads, whole.split("\n")[:-1])
    return {Trial(*(result[name] for name in Trial._fields)): result for result in found}


def to_target(points: Sequence[Sequence[float]], target: float) -> tuple[float, float]:
    """The updates and the seconds at which the line through a curve's points first reaches the target."""
    for before, point in zip([points[0], *points], points, strict=False):
        if point[2] >= target:
            share = (target - before[2]) / (point[2] - before[2]) if before is not point else 0
            return before[0] + share * (point[0] - before[0]), before[1] + share * (point[1] - before[1])
    return math.inf, math.inf


def show(results: Results) -> None:
    for name, task in TASKS.items():
        columns = _columns(results, name)
        costs = {
            key: np.array([to_target(points, task.target) for points in own]) for key, own in columns.items()
        }
        alone, rows = np.median(costs[1, 1], axis=0), []
        for (ranks, factor), curves in columns.items():
            updates, seconds = costs[ranks, factor].T
            timed = ranks <= len(os.sched_getaffinity(0))
            rows.append(
                [
                    _label(ranks, factor),
                    f"{np.isfinite(updates).sum()} of {len(updates)}",
                    _middle(updates / alone[0], 2),
                    _middle(seconds, 0) if timed else "",
                    f"{alone[1] / np.median(seconds):.2f}"
                    if timed and np.isfinite(np.median(seconds))
                    else "",
                    "" if stops_early(ranks, factor) else _final(curves),
                ]
            )
        header = ["", "reached", "updates, against 1 rank", "seconds", "times sooner", "final return"]
        tables.show(
            f"{name} on {task.env}, to a return of {task.target:g}; 1 rank takes {alone[0]:,.0f} updates",
            header,
            rows,
        )


def _columns(results: Results, task: str) -> dict[tuple[int, int], list[Any]]:
    columns: dict[tuple[int, int], list[Any]] = {}
    for trial in sorted(
        results, key=lambda trial: (max(trial.ranks, trial.factor), trial.ranks, trial.factor)
    ):
        if trial.task == task:
            columns.setdefault((trial.ranks, trial.factor), []).append(results[trial]["points"])
    return columns


def _label(ranks: int, factor: int) -> str:
    if ranks == 1:
        return "1 rank" if factor == 1 else f"1 rank, retuned as for {factor}"
    return f"{ranks} ranks, {'plain' if factor == 1 else 'sooner'}"


def _middle(values: np.ndarray, digits: int) -> str:
    """The median over the seeds, then the least and the most."""
    low, middle, high = (
        f"{value:.{digits}f}" if np.isfinite(value) else "never"
        for value in (min(values), np.median(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def _final(curves: list[Any]) -> str:
    """The mean over the seeds, with its 95% bootstrap interval."""
    finals = np.array([np.mean([point[2] for point in points[-_FINAL:]]) for points in curves])
    if len(finals) < 2:
        return f"{finals.mean():.0f}"
    low, high = bootstrap([finals], np.mean, method="percentile", random_state=0).confidence_interval
    return f"{finals.mean():.0f} ({low:.0f} to {high:.0f})"


def _plot(results: Results, ranks: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(TASKS), 3.2), layout="constrained")
    for axes, (name, task) in zip(
        figure.subplots(1, len(TASKS), squeeze=False)[0], TASKS.items(), strict=True
    ):
        for key, curves in _columns(results, name).items():
            if max(key) <= ranks:
                points = np.array([curve[: min(map(len, curves))] for curve in curves])
                seconds, returns = np.median(points[..., 1], axis=0), points[..., 2]
                axes.plot(seconds, np.median(returns, axis=0), label=_label(*key))
                axes.fill_between(seconds, *np.percentile(returns, [25, 75], axis=0), alpha=0.15)
        axes.axhline(task.target, color="grey", linestyle=":")
        axes.set(title=f"{name} on {task.env}", xlabel="seconds", ylabel="return")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)
