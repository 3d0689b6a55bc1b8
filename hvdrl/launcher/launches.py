"""The two ways in which `hvdrl run` starts ranks, signals them and ends them."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from hvdrl.host import exits
from hvdrl.host.children import python_command
from hvdrl.launcher import srun
from hvdrl.launcher.console import Console

GRACE = 120
"""Seconds that the ranks get to save after a signal, unless the user sets them."""
_LAUNCHER_SECONDS = 8  # For the launcher to end once it should. After a cut link mpirun never does.


class Launcher(NamedTuple):
    """Horovod's launcher with these arguments, or srun if there are `nodes`."""

    arguments: Sequence[str]
    nodes: Mapping[str, int] | None = None
    grace: float = GRACE
    max_restarts: int = 0
    requeue: str | None = None
    """The Slurm job to put back in the queue once a signal has made the ranks save."""
    gpus: Mapping[str, int] = {}
    """How many that job has on each node."""


class Launch(ABC):
    """One start of the ranks, until the last has gone."""

    console: Console

    def __init__(self, launcher: Launcher, rank_command: list[str]) -> None:
        self._rank_command = rank_command
        self._grace = launcher.grace
        # The ranks' stderr is a pipe, so a progress bar learns the terminal's width from here.
        width = {"COLUMNS": str(shutil.get_terminal_size().columns)} if sys.stderr.isatty() else {}
        hashing = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0"}  # Whoever built this Horovod.
        self._start(
            launcher,
            width | dict(os.environ) | hashing | {exits.SUPERVISOR: exits.identify(psutil.Process())},
        )

    def wait(self, received: list[int]) -> int:
        """The first signal goes to the ranks. The second, or the end of the grace, goes to the launcher."""
        handled, asked, terminated, deadline = 0, False, False, math.inf
        while (code := self._poll()) is None:
            now = time.monotonic()
            if handled < len(received):
                number, handled = received[handled], handled + 1
                if number == exits.ABORTED:
                    deadline = min(deadline, now + _LAUNCHER_SECONDS)
                elif not any(note.kind == "started" for note in self.console.notes):
                    # There is nothing to save, and all that the ranks and the launcher could say is noise.
                    self.console.muted, deadline = True, min(deadline, now)
                elif not asked:
                    delivered = self._ask_ranks(signal.SIGTERM if number == signal.SIGHUP else number)
                    asked, deadline = True, min(deadline, now + self._grace if delivered else now)
                elif self._insists(number):
                    deadline = min(deadline, now)
            elif now >= deadline:
                self._end(terminated)
                terminated, deadline = True, now + _LAUNCHER_SECONDS
            elif self._has_lost_a_rank():
                deadline = min(deadline, now + _LAUNCHER_SECONDS)
            time.sleep(0.02)
        return (code if code >= 0 else 128 - code) or int(terminated)

    @abstractmethod
    def _start(self, launcher: Launcher, env: dict[str, str]) -> None: ...

    @abstractmethod
    def _poll(self) -> int | None: ...

    @abstractmethod
    def _ask_ranks(self, number: int) -> bool: ...

    @abstractmethod
    def _end(self, again: bool) -> None: ...

    def _insists(self, number: int) -> bool:
        return True

    def _has_lost_a_rank(self) -> bool:
        return False


class Horovodrun(Launch):
    """Through Horovod's launcher, with MPI or Gloo."""

    def _start(self, launcher: Launcher, env: dict[str, str]) -> None:
        command = [*python_command("hvdrl.intercept.horovodrun"), *launcher.arguments, *self._rank_command]
        self._launcher = psutil.Popen(command, env=env, stderr=subprocess.PIPE, start_new_session=True)
        self.console = Console(self._launcher.stderr)

    def _poll(self) -> int | None:
        return self._launcher.poll()

    def _end(self, again: bool) -> None:
        with suppress(psutil.Error):  # mpirun does not hear SIGTERM.
            self._launcher.send_signal(
                signal.SIGKILL if again else signal.SIGINT if self._is_mpirun() else signal.SIGTERM
            )

    def _ask_ranks(self, number: int) -> bool:
        """Past the launcher, which would kill them within seconds. Ranks on other hosts hear from these."""
        delivered = False
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if self._runs_script(process) and not self._runs_script(process.parent()):  # Not a fork.
                    process.send_signal(number)
                    delivered = True
        with suppress(psutil.Error):
            if not delivered and self._is_mpirun() and self._launcher.children():
                self._launcher.send_signal(
                    signal.SIGUSR1
                )  # The one signal that it forwards with no deadline.
                delivered = True
        return delivered

    def _is_mpirun(self) -> bool:
        return psutil.Process(self._launcher.pid).name() in ("mpirun", "prterun")

    def _runs_script(self, process: psutil.Process | None) -> bool:
        return process is not None and process.cmdline()[1:] == self._rank_command[1:]


class Srun(Launch):
    """As a step of a Slurm job."""

    def _start(self, launcher: Launcher, env: dict[str, str]) -> None:
        gloo = "--gloo" in launcher.arguments
        self._step = srun.Step(launcher.nodes or {}, launcher.gpus, gloo, self._rank_command, env)
        assert self._step.stderr is not None
        self.console = Console(self._step.stderr)

    def _poll(self) -> int | None:
        """srun's own code is the highest, which may be that of a rank that it has killed."""
        code = self._step.poll()
        return code and next((note.code for note in self.console.notes if note.kind == "died"), code)

    def _end(self, again: bool) -> None:
        self._step.kill()

    def _ask_ranks(self, number: int) -> bool:
        self._step.ask_ranks(next(note.text for note in self.console.notes if note.kind == "started"), number)
        return True

    def _insists(self, number: int) -> bool:
        """Slurm warns of a job's end with one signal, and begins it with another."""
        return number == signal.SIGINT

    def _has_lost_a_rank(self) -> bool:
        """Ranks that have saved end one by one, and rank 0 may need a while for its MLflow run."""
        notes = self.console.notes
        return any(note.kind == "died" for note in notes) and not any(
            n.kind == "stopped" and n.code for n in notes
        )
