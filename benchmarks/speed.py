"""hvdrl's steps per second beside the other ways to use the same cores."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands
from hvdrl.benchmarks.rounds import Entry, Round, alternate, started

Results = Mapping[str, Sequence[Sequence[Round]]]

OURS, DDP, APART, ALONE = "hvdrl", "DDP", "no communication", "one process"
STEPS = {"SAC": 20, "DDPG": 35, "CQL": 4}  # About half a second a round.


def d3rlpy(ranks: int, rounds: int, plots: Path | None, names: Sequence[str] = tuple(STEPS)) -> None:
    with started(_entries(ranks, "d3rlpy_fit", *names)) as contenders:
        results = {}
        for name in names:
            results[name] = alternate(contenders, rounds, STEPS[name])
            _show(f"d3rlpy's {name}", results[name], ranks)
    if plots:
        _plot(results, ranks, plots / "speed.png")


def actor_critic(ranks: int, rounds: int, plots: Path | None) -> None:
    entries = _entries(ranks, "actor_critic")
    for name, how, env in [
        ("hvdrl through Horovod", "hvdrl", {"HVDRL_TRANSPORT": "horovod"}),
        ("stock Horovod", "horovod", {}),
        ("mpi4py per parameter", "mpi4py", {}),
    ]:
        entries[name] = Entry(commands("horovodrun", ranks, "actor_critic", how), ranks, threads(ranks) | env)
    with started(entries) as contenders:
        _show("A plain actor-critic", alternate(contenders, rounds, 60), ranks)


def threads(ranks: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))}


def _entries(ranks: int, worker: str, *arguments: str) -> dict[str, Entry]:
    return {
        OURS: Entry(commands("horovodrun", ranks, worker, "hvdrl", *arguments), ranks, {}),
        DDP: Entry(commands("torchrun", ranks, worker, "ddp", *arguments), ranks, threads(ranks)),
        APART: Entry(commands("python", ranks, worker, "plain", *arguments), ranks, threads(ranks)),
        ALONE: Entry(commands("python", 1, worker, "plain", *arguments), 1, {}),
    }


def rates(rounds: Sequence[Sequence[Round]]) -> np.ndarray:
    """Per round, the ranks' mean steps per second."""
    return np.array([np.mean([1 / own.total for own in ranks]) for ranks in rounds])


def _show(title: str, results: Results, ranks: int) -> None:
    rows = []
    for name, rounds in results.items():
        total, sampling, communicating, waiting, *_ = 1000 * np.median(np.mean(rounds, axis=1), axis=0)
        split = [sampling, total - sampling - communicating - waiting, communicating, waiting]
        shown = [f"{part:.2f}" if part else "" for part in split]
        ratios = rates(results[OURS]) / rates(rounds)
        rows.append(
            [name, f"{np.median(rates(rounds)):.1f}", "" if name == OURS else tables.spread(ratios), *shown]
        )
    header = [
        "",
        "steps/s",
        "hvdrl against it",
        "sampling ms",
        "compute ms",
        "communication ms",
        "waiting ms",
    ]
    tables.show(f"{title}, {ranks} ranks, {len(results[OURS])} rounds", header, rows)


def _plot(results: Mapping[str, Results], ranks: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        for label, rounds in reversed(list(result.items())):
            low, middle, high = np.percentile(rates(rounds) * len(rounds[0]) * 0.256, [25, 50, 75])
            colour = "#1f6fb2" if label == OURS else "#b8bec6"
            axes.barh(label, middle, xerr=[[middle - low], [high - middle]], color=colour, ecolor="#444444")
        axes.set(title=name, xlabel="thousand samples per second")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"d3rlpy's fit on {ranks} ranks: medians and quartiles")
    figure.savefig(path, dpi=120)
