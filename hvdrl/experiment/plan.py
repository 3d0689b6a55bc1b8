"""A sweep from its flags to its last line: the probe, the parent run, the trials' commands and the outcome."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hvdrl.base.credentials import shown_command
from hvdrl.experiment import probe
from hvdrl.experiment.folder import PlannedTrial, SweepFolder
from hvdrl.experiment.grid import SEED, Grid
from hvdrl.experiment.seats import Seat
from hvdrl.experiment.spelling import Spelling
from hvdrl.experiment.sweep import Sweep
from hvdrl.experiment.trials import Running
from hvdrl.host.trial import Trial
from hvdrl.launcher.script import Script
from hvdrl.options import Options
from hvdrl.report.parent import Parent

_LISTED = 20


@dataclass
class Plan:
    """`launcher` has flags for `hvdrl run`, and the script's options are those of every trial."""

    script: Script
    grid: Grid
    folder: SweepFolder
    seats: Sequence[Seat]
    ranks: int
    launcher: Sequence[str]
    seed_flag: str | None
    checkpoints: bool
    grace: float
    parent: Parent | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._shown = self.grid.shown()
        pairs = zip(self.grid.points(), self._shown.points(), strict=True)
        self._trials = [PlannedTrial(self.folder.path, point, shown) for point, shown in pairs]
        self._options = replace(Options.from_environment(), **self.script.options)

    def show(self) -> None:
        """List the trials, and change nothing."""
        with probe.started(self.script, self._trials[0].point) as parser:
            spelling = Spelling.of(self.grid, parser(), self.seed_flag)
        self._announce(spelling)
        for trial in self._trials:
            command = shown_command([self.script.target, *self._arguments(spelling, trial)])
            print(f"{'done' if trial.version else 'to do':<6}{trial.path.name}: {command}")

    def run(self) -> int:
        """Returns the exit code."""
        options, folder = self._options, self.folder
        with probe.started(self.script, self._trials[0].point) as parser:
            parent = self.parent = Parent(options.experiment, folder.name) if options.tracking else None
            spelling = Spelling.of(self.grid, parser(), self.seed_flag)
        folder.acquire()
        for trial in self._trials:
            trial.take_over()
        if parent:
            described = {
                "command": folder.command,
                "grid": " ".join(f"{k}={','.join(v)}" for k, v in self._shown.axes.items()),
            }
            folder.update(run=parent.open(folder.record.get("run"), options.tags or {}, described))
        self._announce(spelling)
        sweep, status = (
            Sweep(self._trials, folder.version, partial(self._start, spelling), self.grace),
            "FAILED",
        )
        try:
            sweep.run(self.seats[: max(1, sweep.total - sweep.finished)])
            status = "KILLED" if sweep.received else "FAILED" if sweep.failed else "FINISHED"
        finally:
            if parent:
                parent.end(status)
        _conclude(sweep)
        return 128 + sweep.received[0] if sweep.received else int(bool(sweep.failed))

    def _announce(self, spelling: Spelling) -> None:
        versions = [version for trial in self._trials if (version := trial.version)]
        done = f", of which {len(versions)} have finished" * bool(versions)
        lines = {
            "sweep": f"{len(self._trials)} trials{done}; {len(self.seats)} at a time, each on {self.ranks} rank(s)",
            "folder": str(self.folder.path),
        }
        if self.folder.assumed:
            lines["assumed"] = (
                f"an earlier release has noted this folder as `{self.folder.assumed}`, which is taken to be this "
                "command. If it was another, use a new --dir"
            )
        if SEED in self.grid.axes and SEED not in spelling.flags:
            lines["seeds"] = (
                "the script has no seed flag, so hvdrl mixes each trial's seed into those that it sets"
            )
        if stale := sum(version != self.folder.version for version in versions):
            lines["changed"] = (
                f"the script has been edited since {stale} trials finished. To redo them, use a new --dir"
            )
        if self.parent:
            lines["MLflow"] = self.parent.describe()
        print(
            "".join(f"hvdrl | {topic:<11} {text}\n" for topic, text in lines.items()), end="", file=sys.stderr
        )

    def _arguments(self, spelling: Spelling, trial: PlannedTrial) -> list[str]:
        return spelling.arguments(self.script.arguments, trial.point)

    def _start(self, spelling: Spelling, folder: PlannedTrial, seat: Seat) -> Running:
        script, point, parent = self.script, folder.point, self.parent
        options: dict[str, Any] = {**script.options, "run_name": folder.label}
        options["checkpoint_dir"] = folder.checkpoints if self.checkpoints else "none"
        if parent:
            options["experiment"] = parent.experiment
            if folder.log.exists() and not folder.has_checkpoints():
                parent.drop(folder.path.name, folder.spools)
        words = [*self.launcher, "--grace", str(self.grace), "-np", str(self.ranks), *_as_flags(options)]
        words += ["-H", f"{seat.host}:{self.ranks}"] if seat.host else []
        words += [
            *["-m"] * script.is_module,
            "--",
            *map(_from_anywhere, [script.target, *self._arguments(spelling, folder)]),
        ]
        seed = int(point[SEED]) if SEED in point and SEED not in spelling.flags else None
        tags = parent.tags(folder.path.name) if parent else {}
        trial = Trial(str(folder.files), script.folder, folder.shown, tags, seed, seat.gpus)
        return Running(folder, seat, trial, words, parent.variables() if parent else {})


def _as_flags(options: Mapping[str, Any]) -> list[str]:
    flags = {name.replace("_", "-"): value for name, value in options.items()}
    return [
        f"--{'no-' * (not v)}{name}" if isinstance(v, bool) else f"--{name}={v}" for name, v in flags.items()
    ]


def _from_anywhere(word: str) -> str:
    """A trial's folder has links to all that is below the starting one, and to nothing above it."""
    flag, equals, path = ("", "", word) if word.startswith("..") else word.partition("=")
    return flag + equals + os.path.abspath(path) if path.startswith("../") and os.path.exists(path) else word


def _conclude(sweep: Sweep) -> None:
    lines = []
    if shared := sorted(path for path, count in sweep.overwritten.items() if count > 1):
        lines.append(
            f"hvdrl: several trials wrote {shared[0]}{f' and {len(shared) - 1} more' * (len(shared) > 1)}, so it "
            "holds only one trial's result. A relative path would give each its own."
        )
    if sweep.hopeless:
        first = sweep.failed[0]
        lines += [f"\nThe end of {first.folder.log}:\n\n{first.tail}\n"]
        lines += [
            f"hvdrl: the first {len(sweep.failed)} trials failed alike, so the sweep has stopped: {first.error}"
        ]
    elif sweep.failed:
        lines += [f"\n{len(sweep.failed)} of {sweep.total} trials failed:"]
        lines += [f"  {f.folder.label}: {f.error}\n    {f.folder.log}" for f in sweep.failed[:_LISTED]]
        lines += [f"  {failed.folder.label}" for failed in sweep.failed[_LISTED:]]
    if sweep.finished < sweep.total and not sweep.hopeless:
        lines.append(
            f"hvdrl: {sweep.finished} of {sweep.total} trials have finished. Run the same command to go on."
        )
    if lines:
        print("\n".join(lines), file=sys.stderr)
