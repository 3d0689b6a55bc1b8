"""Starts Horovod's launcher, gives the ranks its signals, and sees that no process of the job is left."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from hvdrl.files import leftovers
from hvdrl.host import endings, exits, terminal
from hvdrl.host.children import adopt_orphans, python_command
from hvdrl.install.target import require_horovod
from hvdrl.launcher.console import Console
from hvdrl.launcher.script import Script
from hvdrl.report.sender import WRITER

GRACE = 120
"""Seconds that the ranks get to save after a signal, unless the user sets them."""
_WRITER_SECONDS = 12
_LAUNCHER_SECONDS = 8  # For the launcher to end once it should. After a cut link mpirun never does.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@terminal.offered()
def supervise(
    script: Script,
    launcher_arguments: list[str],
    grace: float,
    max_restarts: int,
    entry: str = Script.__module__,
) -> int:
    """Returns the job's exit code. Each rank calls the `main` of the module `entry`."""
    rank_command = [*python_command(entry), script.encode()]
    adopt_orphans()
    received: list[int] = []
    for number in (*_SIGNALS, exits.ABORTED):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, frame: received.append(number))
    require_horovod()
    for restart in range(max_restarts + 1):
        launch = _Launch(launcher_arguments, rank_command, grace)
        code = launch.wait(received)
        _end_descendants()
        launch.console.close()
        leftovers.rescue_all(exits.identify(psutil.Process()))
        received[:] = [number for number in received if number != exits.ABORTED]
        if code:
            line = endings.last_line(launch.console.notes, code, next(iter(received), None))
            print("\n" * (not launch.console.at_line_start) + f"hvdrl: {line}", file=sys.stderr)
        if received or code == 0:
            break
        if restart < max_restarts:
            print(f"hvdrl: exit code {code}. Restart {restart + 1} of {max_restarts}.", file=sys.stderr)
    return 128 + received[0] if received else code


class _Launch:
    def __init__(self, launcher_arguments: list[str], rank_command: list[str], grace: float) -> None:
        self._rank_command = rank_command
        self._grace = grace
        # The ranks' stderr is a pipe, so a progress bar learns the terminal's width from here.
        width = {"COLUMNS": str(shutil.get_terminal_size().columns)} if sys.stderr.isatty() else {}
        hashing = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0"}  # Whoever built this Horovod.
        self._launcher = subprocess.Popen(
            [*python_command("hvdrl.intercept.horovodrun"), *launcher_arguments, *rank_command],
            env=width | dict(os.environ) | hashing | {exits.SUPERVISOR: exits.identify(psutil.Process())},
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._launcher.stderr is not None
        self.console = Console(self._launcher.stderr)

    def wait(self, received: list[int]) -> int:
        """The first signal goes to the ranks. The second, or the end of the grace, goes to the launcher."""
        handled, asked, terminated, deadline = 0, False, False, float("inf")
        while (code := self._launcher.poll()) is None:
            if handled < len(received):
                number, handled = received[handled], handled + 1
                if number == exits.ABORTED:
                    deadline = min(deadline, time.monotonic() + _LAUNCHER_SECONDS)
                elif not any(note.kind == "started" for note in self.console.notes):
                    # There is nothing to save, and all that the ranks and the launcher could say is noise.
                    self.console.muted, deadline = True, min(deadline, time.monotonic())
                else:
                    delivered = not asked and self._ask_ranks(
                        signal.SIGTERM if number == signal.SIGHUP else number
                    )
                    asked, deadline = True, min(deadline, time.monotonic() + self._grace * delivered)
            elif time.monotonic() >= deadline:
                self._launcher.send_signal(signal.SIGKILL if terminated else signal.SIGTERM)
                terminated, deadline = True, time.monotonic() + _LAUNCHER_SECONDS
            time.sleep(0.05)
        return (code if code >= 0 else 128 - code) or int(terminated)

    def _ask_ranks(self, number: int) -> bool:
        """Past the launcher, which would kill them within seconds. Ranks on other hosts hear from these."""
        delivered = False
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if self._runs_script(process) and not self._runs_script(process.parent()):  # Not a fork.
                    process.send_signal(number)
                    delivered = True
        with suppress(psutil.Error):
            launcher = psutil.Process(self._launcher.pid)
            if not delivered and launcher.name() in ("mpirun", "prterun") and launcher.children():
                launcher.send_signal(signal.SIGUSR1)  # The one signal that it forwards with no deadline.
                delivered = True
        return delivered

    def _runs_script(self, process: psutil.Process | None) -> bool:
        return process is not None and process.cmdline()[1:] == self._rank_command[1:]


def _end_descendants() -> None:
    """The MLflow writer gets time to record how the job ended. If it needs more, it goes on alone."""
    writers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            if any(WRITER in word for word in process.cmdline()):
                writers.append(process)
            else:
                process.kill()
                process.wait(1)
    psutil.wait_procs(writers, _WRITER_SECONDS)
