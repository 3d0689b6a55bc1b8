"""What a sweep costs beside shell loops, how fast a large one starts and is reported, and what an empty job takes."""

import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import launched

HVDRL = [sys.executable, "-m", "hvdrl"]
_TRIALS, _SECONDS, _PATIENCE = 8, 60, 3600
_RUNS, _POINTS = 100, 10_000
_TRIAL = """
import argparse, pathlib, time
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int), parser.add_argument("--steps", type=int)
args = parser.parse_args()
from stable_baselines3 import PPO
model, start = PPO("MlpPolicy", "CartPole-v1", seed=args.seed), time.perf_counter()
model.learn(args.steps)
pathlib.Path("seconds").write_text(str(time.perf_counter() - start))
"""
_FILL = f"""
import sqlite3, numpy as np
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
client, draw = MlflowClient(), np.random.default_rng(0)
runs = [client.create_run("0").info.run_id for _ in range({_RUNS})]
for number, run in enumerate(runs):
    client.log_batch(run, [Metric("return", 0, 0, 0)], [Param("algo", str(number % 10))])
    client.set_terminated(run)
with sqlite3.connect("mlflow.db") as store:
    for run in runs:
        rows = [(value, step, run, step) for step, value in enumerate(draw.normal(size={_POINTS}).cumsum()) if step]
        columns = "key, value, timestamp, run_uuid, step, is_nan"
        store.executemany(f"INSERT INTO metrics ({{columns}}) VALUES ('return', ?, ?, ?, ?, 0)", rows)
"""
_ONE = {"OMP_NUM_THREADS": "1"}


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    """`ranks` trials run at a time, each on one core."""
    probe = 6 * 2048
    with launched(
        [["sh", "-c", _lines("train.py", _TRIAL, f"{_python()} train.py --steps {probe}")]], _ONE
    ) as launch:
        launch.wait(_PATIENCE)
        steps = ["--steps", str(round(probe * _SECONDS / float((launch.folder / "seconds").read_text())))]
    loops = "".join(
        f"(for seed in {' '.join(map(str, range(first, _TRIALS, ranks)))}; do "
        f"{_python()} train.py --seed $seed {' '.join(steps)}; done) & "
        for first in range(ranks)
    )
    sweep = shlex.join([*HVDRL, "sweep", "--seeds", str(_TRIALS), "-j", str(ranks), "train.py", *steps])
    seconds = _alternate({"shell loops": loops + "wait", "hvdrl sweep": sweep}, _TRIAL, rounds)
    rows = [
        [name, tables.spread(own, 0), tables.spread(own / seconds["shell loops"])]
        for name, own in seconds.items()
    ]
    tables.show(
        f"{_TRIALS} trials of PPO, {steps[1]} steps each, {rounds} rounds", ["", "seconds", "ratio"], rows
    )


def run_start(ranks: int, rounds: int, plots: Path | None) -> None:
    lines = {"import torch": f"{_python()} train.py"}
    lines |= {
        f"{count} rank(s)": shlex.join([*HVDRL, "run", "-np", str(count), "train.py"]) for count in (1, ranks)
    }
    seconds = _alternate(lines, "import torch", rounds)
    bare = seconds["import torch"]
    rows = [[name, tables.spread(own, 1), tables.spread(own / bare)] for name, own in seconds.items()]
    tables.show(
        f"An empty tracked job in a new folder, {rounds} rounds",
        ["", "seconds", "against import torch"],
        rows,
    )
    rows = [
        ["from the command to the first of 1,000 trials", f"{_first_trial():.1f}"],
        [f"a report on {_RUNS} runs of {_POINTS:,} points", f"{_report():.1f}"],
    ]
    tables.show("Large sweeps", ["", "seconds"], rows)


def _python() -> str:
    return shlex.quote(sys.executable)


def _lines(name: str, source: str, then: str) -> str:
    return f"set -e; printf %s {shlex.quote(source)} > {name}; {then}"


def _alternate(lines: Mapping[str, str], source: str, rounds: int) -> dict[str, np.ndarray]:
    seconds: dict[str, list[float]] = {name: [] for name in lines}
    for number in range(rounds):
        for name in list(lines)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            with launched([["sh", "-c", _lines("train.py", source, lines[name])]], _ONE) as launch:
                launch.wait(_PATIENCE)
                seconds[name].append(time.perf_counter() - start)
    return {name: np.array(own) for name, own in seconds.items()}


def _first_trial() -> float:
    sweep = shlex.join([*HVDRL, "sweep", "--seeds", "1000", "train.py", "--steps", "1"])
    start = time.perf_counter()
    with launched([["sh", "-c", _lines("train.py", _TRIAL, f"exec {sweep}")]]) as launch:
        while not any(launch.folder.glob("sweeps/*/*/output.log")):
            launch.require_healthy()
            time.sleep(0.02)
        return time.perf_counter() - start


def _report() -> float:
    report = shlex.join([*HVDRL, "report", "--experiment", "Default", "--group-by", "algo"])
    with launched(
        [["sh", "-c", _lines("fill.py", _FILL, f"{_python()} fill.py; touch filled; {report}")]]
    ) as launch:
        launch.wait(_PATIENCE)
        return time.time() - (launch.folder / "filled").stat().st_mtime
