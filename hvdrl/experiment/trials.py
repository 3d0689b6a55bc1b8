"""One trial's process, from its start to its last line."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hvdrl.base.credentials import without_credentials
from hvdrl.experiment.folder import PlannedTrial
from hvdrl.experiment.seats import Seat
from hvdrl.files.links import Links
from hvdrl.host import children
from hvdrl.host.trial import WORDS, Trial

_TAIL = 4000
_THE_PARENTS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME")


class Running:
    """It is `hvdrl run`, in the trial's own folder. If the sweep is killed, it gets SIGTERM and saves."""

    def __init__(
        self, folder: PlannedTrial, seat: Seat, trial: Trial, words: Sequence[str], env: Mapping[str, str]
    ) -> None:
        self.folder, self.seat, self.began = folder, seat, time.monotonic()
        self._links = Links(trial.files, trial.source)
        self._links.lay(but=str(folder.path.parent))
        threads = {"OMP_NUM_THREADS": str(seat.threads or 1), "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}
        inherited = {name: value for name, value in os.environ.items() if name not in _THE_PARENTS}
        with folder.log.open("ab") as log:
            self._start = log.tell()
            self.process = subprocess.Popen(
                children.python_command("hvdrl.cli"),
                cwd=trial.files,
                env={
                    **threads,
                    **inherited,
                    **env,
                    **trial.variables(),
                    "PWD": trial.files,
                    WORDS: json.dumps(["run", *words]),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_tie,
            )

    def close(self) -> set[str]:
        """Once it has ended. Returns the files that it has overwritten outside its folder."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # Workers that it has left behind.
        self._links.clear()
        listed = Path(self._links.elsewhere)
        paths = set(os.fsdecode(listed.read_bytes()).split("\0")[:-1]) if listed.exists() else set()
        return set(filter(os.path.isfile, paths))

    def tail(self) -> str:
        """Of this launch's output."""
        with self.folder.log.open("rb") as log:
            log.seek(max(self._start, os.fstat(log.fileno()).st_size - _TAIL))
            return without_credentials(log.read().decode(errors="replace").strip())

    def error(self) -> str:
        if (code := self.process.returncode) < 0:
            return f"it died of signal {-code} ({signal.strsignal(-code)})"
        last = self.tail().splitlines()[-1:] or [f"it exited with code {code}"]
        return last[0].removeprefix("hvdrl: ").removesuffix(" Fix that (see above), and run again.")


def _tie() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    children.die_with_parent(signal.SIGTERM)
