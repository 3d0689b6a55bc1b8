"""Makes a report: reads the runs, writes the files, and attaches them to the parent run."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdrl.errors import HvdrlError
from hvdrl.experiment import folder, formats, results
from hvdrl.experiment.results import Request
from hvdrl.report.history import History

_ELSEWHERE = Path("hvdrl-report")


class Choice(NamedTuple):
    """Which runs. A source is a sweep's folder, or a run's id or name."""

    sources: Sequence[str]
    experiment: str | None = None
    terms: str = ""


def report(
    choice: Choice, metric: str | None, request: Request, form: str = "text", out: Path | None = None
) -> None:
    """The table goes to standard output, and all else that it says to standard error."""
    sources = list(choice.sources)
    if not (sources or choice.experiment or choice.terms):
        if (latest := folder.latest()) is None:
            raise HvdrlError(
                "No sweep has run here. Name a sweep's folder or some runs, or give --experiment."
            )
        sources = [str(latest)]
    sweeps = {source: _run_of(Path(source)) for source in sources if Path(source, folder.RECORD).exists()}
    history = History()
    roots, runs = history.runs(
        [sweeps.get(source, source) for source in sources], choice.experiment, choice.terms
    )
    if not runs:
        raise HvdrlError("No run fits that choice. `hvdrl ui` shows the runs that there are.")
    metric = results.choose_metric(runs, metric)
    chosen, notes = results.usable(runs, metric)
    found = results.summarise(chosen, history.curves(chosen, metric), metric, request)
    found = found._replace(notes=notes + found.notes)
    print(formats.TABLES[form][1](found), end="", flush=True)
    if form == "csv":
        print(*found.notes, sep="\n", end="\n" * bool(found.notes), file=sys.stderr)
    out = out or (Path(sources[0], "report") if len(sources) == 1 and sweeps else _ELSEWHERE)
    name = re.sub(r"[^\w-]+", "_", metric)[:100] + "-by-time" * (request.axis == "time")
    files = [out / f"{name}.png"]
    try:
        out.mkdir(parents=True, exist_ok=True)
        formats.draw(found, files[0])
        for suffix, table in formats.TABLES.values():
            files.append(out / f"{name}{suffix}")
            files[-1].write_text(table(found), encoding="utf-8")
    except OSError as error:
        raise HvdrlError(
            f"The report cannot be written to {out} ({error.strerror}). Choose another --out."
        ) from None
    attached = len(roots) == 1 and len(runs) > 1
    if attached:
        history.attach(roots[0].id, files)
    where = f", and on the run {roots[0].name}" if attached else ""
    print(f"\nThe plot is {files[0]}. The table is beside it in four formats{where}.", file=sys.stderr)


def _run_of(path: Path) -> str:
    if not (run_id := folder.read(path).get("run")):
        raise HvdrlError(f"The sweep in {path} ran with --no-tracking, so there are no metrics to report.")
    return str(run_id)
