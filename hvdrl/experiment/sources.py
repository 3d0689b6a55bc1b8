"""Finds the runs that a report is of, and what they have left on the disk."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdrl.base.credentials import without_credentials
from hvdrl.errors import HvdrlError
from hvdrl.experiment import folder
from hvdrl.experiment.chains import Chain, chains
from hvdrl.experiment.results import note
from hvdrl.report.history import History, StoreError
from hvdrl.report.parent import SWEEP, TRIAL
from hvdrl.report.tracking_store import limited_requests
from hvdrl.report.writer import send_left

_OF_HVDRL = re.compile(r"(packages\.txt|failure\.txt|params|replaced|report)$")


class Choice(NamedTuple):
    """Which runs. A source is a sweep's folder, or a run's id or name."""

    sources: Sequence[str]
    experiment: str | None = None
    terms: str = ""


class Sources:
    """`chains` are the runs that have finished, and `notes` name all others."""

    def __init__(self, choice: Choice) -> None:
        sources = list(choice.sources)
        if not (sources or choice.experiment or choice.terms):
            if (latest := folder.latest()) is None:
                raise HvdrlError(
                    "No sweep has run here. Name a sweep's folder or some runs, or give --experiment."
                )
            sources = [str(latest)]
        ids = {source: _run_of(Path(source)) for source in sources if Path(source, folder.RECORD).exists()}
        self._sweeps = folder.by_run() | {run_id: Path(source) for source, run_id in ids.items()}
        self.history = History()
        names = [ids.get(source, source) for source in sources]
        roots, runs = self.history.runs(names, choice.experiment, choice.terms)
        met = self._sweeps.keys() & {run.tags.get(SWEEP, run.id) for run in runs}
        trials = [(run_id, trial) for run_id in sorted(met) for trial in folder.trials(self._sweeps[run_id])]
        if sum(_send(trial) for _, trial in trials):
            roots, runs = self.history.runs(names, choice.experiment, choice.terms)
        if not runs:
            raise HvdrlError("No run fits that choice. `hvdrl ui` shows the runs that there are.")
        self.parent = roots[0] if len(roots) == 1 and len(runs) > 1 else None
        self.folder = Path(sources[0]) if len(sources) == 1 and ids else None
        every = [chain for chain in chains(runs) if chain.runs[0].id not in self._sweeps]
        self.chains = [chain for chain in every if chain.finished]
        self.notes = note(
            [chain.name for chain in every if not chain.finished], "Left out, since they have not finished"
        )
        found = {(run.tags.get(SWEEP), run.tags.get(TRIAL)) for run in runs}
        whole = {run.id for run in runs if not choice.terms}
        lost = [
            trial.path.name for key, trial in trials if key in whole and (key, trial.path.name) not in found
        ]
        self.notes += note(lost, "Left out, since MLflow has no run of these trials (see their output.log)")
        if not self.chains:
            raise HvdrlError(
                " ".join(["No run has finished. Run the sweep again to finish its trials.", *self.notes])
            )

    def working_folder(self, chain: Chain) -> Path | None:
        """That of a sweep's trial."""
        sweep = self._sweeps.get(chain.runs[0].tags.get(SWEEP, ""))
        return folder.TrialFolder(sweep / chain.trial).files.absolute() if sweep and chain.trial else None

    def files(self, chain: Chain) -> list[str]:
        """The run's artifacts, such as its model, and then what its trial has written, from the largest."""
        stored = [
            path for path in self.history.artifacts(chain.runs[-1]) if not _OF_HVDRL.match(Path(path).name)
        ]
        own = self.working_folder(chain)
        sizes = {str(path): path.stat().st_size for path in (own.rglob("*") if own else ()) if path.is_file()}
        return stored + sorted(sizes, key=lambda path: (-sizes[path], path))


def _run_of(path: Path) -> str:
    if not (run_id := folder.read(path).get("run")):
        raise HvdrlError(f"The sweep in {path} ran with --no-tracking, so there are no metrics to report.")
    return str(run_id)


@limited_requests()
def _send(trial: folder.TrialFolder) -> int:
    """A trial may have ended while MLflow was down. Returns how many of its launches had records left."""
    try:
        return sum(map(send_left, trial.spools)) if trial.version else 0
    except Exception as error:
        raise StoreError(
            without_credentials(
                f"The records of {trial.path.name} cannot be sent to MLflow ({error}). They are kept."
            )
        ) from None
