"""`hvdrl bench --script`: a short stretch of the user's own script, on 1, 2, 4 ... ranks."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvdrl.base.patches import Patches
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.launches import commands, launched, visible_gpus
from hvdrl.benchmarks.scaling import rank_counts
from hvdrl.files.overlay import Overlay
from hvdrl.files.scope import ASIDE, Scope, untouched
from hvdrl.host.placement import placement
from hvdrl.intercept import install, script_mlflow
from hvdrl.job import open_jobs
from hvdrl.job.job import Job
from hvdrl.launcher import script as scripts
from hvdrl.report import verdict

_PATIENCE = 1800  # Seconds for the script to load its data, warm up and take the steps.
_SETTLING = 0.2  # Of the stretch.
_PAUSE = 20  # Times the usual gap between updates: an on-policy algorithm is collecting.
_FIXED = {
    **dict.fromkeys(["tracking", "file_overlay", "checkpoint_buffers"], False),
    **dict.fromkeys(["checkpoint_dir", "checkpoint_every", "keep_last", "keep_best"]),
    "check_every": 250,  # The noise is pooled at the checks.
}


def run(path: str, arguments: list[str], ranks: int, rounds: int, seconds: float) -> None:
    counts = rank_counts(ranks)
    script = scripts.Script(path, False, arguments, {}, os.getcwd())
    results: dict[int, list[dict[str, Any]]] = {count: [] for count in [1, *counts]}
    for number in range(rounds):
        for count in list(results)[:: -1 if number % 2 else 1]:
            results[count].append(_time(script, count, seconds))
    rates = {count: np.array([found["rate"] for found in each]) for count, each in results.items()}
    scales = [found["scale"] for count in counts for found in results[count] if found["scale"] is not None]
    scale = float(np.median(scales)) if scales else None
    rows = []
    for count, rate in rates.items():
        ratio = rate / rates[1]
        useful = "" if scale is None else f"{np.median(ratio) * verdict.steps_saved(scale, count):.2f}"
        rows.append(
            [count, f"{np.median(rate):.1f}", tables.spread(ratio), tables.spread(ratio * count), useful]
        )
    header = ["ranks", "updates/s", "against one", "ends sooner with --sooner", "of which the noise supports"]
    tables.show(f"{Path(path).name}: {rounds} round{'s' * (rounds > 1)} of {seconds:g} s", header, rows)
    if scale is not None:
        print(
            f"\nThe gradients' noise leaves room for about {max(1, round(scale)):,} ranks. It grows with training."
        )


def rate_of(moments: list[float]) -> float:
    """Updates a second. Where they come in bursts, it is that of whole cycles."""
    times = np.array(moments)
    gaps = np.diff(times)
    bursts = np.flatnonzero(gaps > _PAUSE * np.median(gaps)) + 1
    cycles = len(bursts) > 1 and gaps[bursts - 1].sum() > 0.1 * gaps.sum()
    first, last = (bursts[0], bursts[-1]) if cycles else (int(_SETTLING * len(gaps)), len(gaps))
    return float((last - first) / (times[last] - times[first]))


def _time(script: scripts.Script, ranks: int, seconds: float) -> dict[str, Any]:
    lines = commands("horovodrun" if ranks > 1 else "python", ranks, "script", seconds)
    with launched(lines, {"WANDB_MODE": "disabled", **visible_gpus(), **script.variables()}) as launch:
        result, deadline = launch.folder / "result.json", time.monotonic() + _PATIENCE + seconds
        while launch.processes[0].poll() is None and not result.exists():
            if time.monotonic() > deadline:
                raise launch.failure(f"took too few optimizer steps in {_PATIENCE} s")
            time.sleep(0.2)
        if not result.exists():
            launch.require_healthy()
            raise launch.failure("ended before the script's third update, so there is nothing to time")
        return json.loads(result.read_text())


class _Stretch:
    """In each rank. The driver ends the launch once rank 0 has written its result."""

    def __init__(self, seconds: float, folder: Path) -> None:
        self._seconds, self._folder = seconds, folder
        self._moments: list[float] = []
        self._turn = 0
        self._scale: float | None = None

    def stepped(self, *_: object) -> None:
        job = open_jobs.current()
        if job is None or job.state.turns == self._turn:
            return
        self._turn = job.state.turns
        self._moments.append(time.perf_counter())
        if job.engine and (found := job.engine.noise.estimates()):
            self._scale = min(estimate.scale for estimate in found.values())
        if self._moments[-1] - self._moments[0] > self._seconds and job.group.rank == 0:
            self.report()

    def report(self) -> None:
        if len(self._moments) > 2:
            with untouched():
                part = self._folder / "result.part"
                part.write_text(json.dumps({"rate": rate_of(self._moments), "scale": self._scale}))
                part.replace(self._folder / "result.json")


class _Scratch(Overlay):
    def _is_own(self, path: str) -> bool:
        """Not even what the script writes on one rank alone reaches the disk."""
        return False


def _without_records(original: Callable[..., None], job: Job, values: Mapping[str, Any]) -> None:
    original(job, {name: value for name, value in values.items() if name not in _FIXED})


def _work(script: scripts.Script, seconds: float) -> None:
    """All ranks write to layers that are thrown away, so that a short run replaces no result of a real one."""
    rank, stretch, patches = placement().rank, _Stretch(seconds, Path.cwd()), Patches()
    folder = os.path.abspath(f"rank{rank}")
    os.makedirs(folder)
    os.chdir(script.folder)
    install.one_set_of_files(
        patches, _Scratch(folder, Scope(), None, f"{folder}/{ASIDE}", folder, time.time())
    )
    if rank == 0:
        script_mlflow.shadow_stores(patches)
    patches.wrap(Job, "configure", _without_records)
    register_optimizer_step_post_hook(stretch.stepped)
    try:
        scripts.run(script._replace(options=_FIXED), rank)
    finally:
        if rank == 0 and isinstance(sys.exc_info()[1], (type(None), SystemExit)):
            stretch.report()


if __name__ == "__main__":
    _work(scripts.Script.inherited(), float(sys.argv[1]))
