"""`hvdrl.compare`: a report's numbers, its best run and its files."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hvdrl.errors import HvdrlError
from hvdrl.experiment import figures, formats, frames, metrics, references, results
from hvdrl.experiment.chains import Curves
from hvdrl.experiment.results import Request, Results
from hvdrl.experiment.sources import Choice, Sources

_ELSEWHERE = Path("hvdrl-report")
_BEHIND = (frames.runs, frames.curves, frames.bands, frames.improvement, frames.profiles)
_LISTED = 5


class Best(NamedTuple):
    """The best run of the best row."""

    settings: dict[str, str]
    run: str
    run_id: str
    task: str
    score: float
    folder: Path | None
    """The working folder of a sweep's trial."""
    files: list[str]
    """The run's artifacts, and then the files in that folder."""


class Report:
    """What `compare` returns. Each data frame has the lines of all metrics."""

    def __init__(self, sources: Sources, every: Sequence[Results]) -> None:
        self._sources, self._results = sources, {found.metric.name: found for found in every}
        self.metrics = list(self._results)
        self.notes = list(dict.fromkeys(note for found in every for note in found.notes))

    @property
    def table(self) -> pd.DataFrame:
        return self._frame(frames.table)

    @property
    def runs(self) -> pd.DataFrame:
        return self._frame(frames.runs)

    @property
    def curves(self) -> pd.DataFrame:
        return self._frame(frames.curves)

    @property
    def bands(self) -> pd.DataFrame:
        return self._frame(frames.bands)

    @property
    def improvement(self) -> pd.DataFrame:
        return self._frame(frames.improvement)

    @property
    def profiles(self) -> pd.DataFrame:
        return self._frame(frames.profiles)

    def best(self, metric: str | None = None, task: str | None = None) -> Best:
        """By the first metric and over all tasks, unless these are given."""
        if (found := self._results.get(metric or self.metrics[0])) is None:
            raise HvdrlError(f"The report has no metric {metric!r}. It has: {', '.join(self.metrics)}.")
        if task is not None and task not in found.tasks:
            raise HvdrlError(f"The report has no task {task!r}. It has: {', '.join(found.tasks) or 'none'}.")
        if not (ranked := found.ranked()):
            raise HvdrlError(" ".join(["No row has a score.", *found.notes]))
        samples = [sample for sample in ranked[0].samples if task in (None, sample.task)]
        sample = max(samples, key=lambda sample: found.metric.sign * sample.score)
        chain, settings = sample.trace.chain, dict(zip(found.names, ranked[0].settings, strict=True))
        places = self._sources.working_folder(chain), self._sources.files(chain)
        return Best(settings, chain.name, chain.runs[-1].id, sample.task, float(sample.score), *places)

    def text(self, form: str = "text") -> str:
        """The tables, as "text", "csv", "markdown" or "latex"."""
        if form not in formats.TABLES:
            raise ValueError(f"{form!r} is not a format. Use one of: {', '.join(formats.TABLES)}.")
        if form == "csv":
            return formats.as_csv(self.table)
        return "\n".join(map(formats.TABLES[form][1], self._results.values()))

    def __repr__(self) -> str:
        return self.text()

    def save(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        title: str | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        names: Mapping[str, str] | None = None,
        size: tuple[float, float] | None = None,
    ) -> list[Path]:
        """Write the figures, the tables and the numbers. The first of the files is the first metric's PNG."""
        style = figures.Style(
            title, xlabel, ylabel, {str(old): new for old, new in (names or {}).items()}, size
        )
        style.require_known(list(self._results.values()))
        if size and not (len(size) == 2 and all(1 <= side <= 100 for side in size)):
            raise HvdrlError(
                f"The size {size} is not a width and a height in inches, from 1 to 100, as in 7x3."
            )
        own = self._sources.folder
        folder = Path(out).expanduser() if out else own / "report" if own else _ELSEWHERE
        files: list[Path] = []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for found in self._results.values():
                stem = re.sub(r"[^\w-]+", "_", found.metric.name)[:100] + "-by-time" * (
                    found.request.axis == "time"
                )
                while any(path.stem.lower() == stem.lower() for path in files):
                    stem += "_"
                files += _write(found, style, folder / stem)
        except OSError as error:
            raise HvdrlError(
                f"The report cannot be written to {folder} ({error.strerror}). Choose another --out."
            ) from None
        return files

    def publish(self, files: Sequence[Path]) -> list[str]:
        """Attach the files to the runs' parent, if they have one. Returns the lines that end the command."""
        lines, found = [], next(iter(self._results.values()))
        if ranked := found.ranked():
            lines += [f"The best row by {found.title} is {found.label(ranked[0])}."] * (len(found.rows) > 1)
            if ranked[1:]:
                chance, low, high = found.improvement(*ranked[:2])
                lines[0] += (
                    f" The probability that it beats the next, {found.label(ranked[1])}, is {chance:.2f} "
                    f"({low:.2f} to {high:.2f})."
                )
            for best in (self.best(task=task) for task in found.tasks):
                shown = best.files[: _LISTED if len(found.tasks) == 1 else 1]
                lines.append(
                    f"The best run{f' on {best.task}' * bool(best.task)} is {best.run}, with {best.score:.4g}."
                )
                lines += [
                    f"  {os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path}"
                    for path in shown
                ]
                lines += [f"  and {len(best.files) - len(shown)} more"] * (best.files != shown)
        if parent := self._sources.parent:
            self._sources.history.attach(parent.id, files)
        where = f", and on the run {parent.name}" if parent else ""
        lines.append(
            f"The plot is {files[0]}. Its PDF and SVG, the tables and all numbers are beside it{where}."
        )
        return list(map(formats.visible, lines))

    def _frame(self, make: Callable[[Results], pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(map(make, self._results.values()), ignore_index=True)


def compare(
    *sources: str | os.PathLike[str],
    metric: str | Sequence[str] = (),
    experiment: str | None = None,
    filter: str = "",
    group_by: str | Sequence[str] = (),
    tasks: str | None = None,
    reference: references.Given | None = None,
    against: str = "steps",
    last: int = 1,
    smooth: int = 1,
) -> Report:
    """What `hvdrl report` shows, for Python. The arguments are its flags. It writes nothing until `save`."""
    if against not in ("steps", "time"):
        raise ValueError(f"against={against!r} is not valid. Use 'steps' or 'time'.")
    if not all(isinstance(count, int) and count > 0 for count in (last, smooth)):
        raise ValueError(f"last={last!r} and smooth={smooth!r} must be whole numbers above 0.")
    wanted, groups = ([given] if isinstance(given, str) else given for given in (metric, group_by))
    names = [name.strip() for given in groups for name in given.split(",") if name.strip()]
    found = Sources(Choice([os.fspath(source) for source in sources], experiment, filter))
    curves = Curves(found.history, found.chains)
    chosen = metrics.several(found.chains, wanted)
    chosen, notes = (chosen, []) if chosen else metrics.returns(found.chains, curves)
    request = Request(names, tasks, against, last, smooth, reference)
    every = [results.summarise(found.chains, curves, each, request) for each in chosen]
    return Report(found, [each._replace(notes=found.notes + each.notes + notes) for each in every])


def _write(found: Results, style: figures.Style, stem: Path) -> list[Path]:
    files = figures.draw(found, style, stem)
    if found.ranked()[1:]:
        files += figures.draw_comparison(found, style, stem.with_name(f"{stem.name}-comparison"))
    texts = {suffix: table(found) for suffix, table in formats.TABLES.values()}
    texts |= {f"-{make.__name__}.csv": formats.as_csv(make(found)) for make in _BEHIND}
    for suffix, text in texts.items():
        files.append(stem.with_name(stem.name + suffix))
        files[-1].write_text(text, encoding="utf-8")
    return files
