"""Starts the ranks' launcher, gives the ranks its signals, and sees that no process of the job is left."""

import os
import signal
import sys
from contextlib import suppress

import psutil

from hvdrl.host import endings, exits, scratch, slurm, terminal
from hvdrl.host.children import adopt_orphans, python_command
from hvdrl.install.target import require_horovod
from hvdrl.launcher.launches import Horovodrun, Launcher, Srun
from hvdrl.launcher.script import Script
from hvdrl.report.sender import WRITER

_WRITER_SECONDS = 12
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@terminal.offered()
@scratch.provided()
def supervise(script: Script, launcher: Launcher, entry: str = Script.__module__) -> int:
    """Returns the job's exit code. Each rank calls the `main` of the module `entry`."""
    rank_command = python_command(entry)
    os.environ.update(script.variables())
    if not launcher.nodes:
        adopt_orphans()
    received: list[int] = []
    for number in (*_SIGNALS, exits.ABORTED):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, frame: received.append(number))
    require_horovod()
    for restart in range(launcher.max_restarts + 1):
        launch = (Srun if launcher.nodes else Horovodrun)(launcher, rank_command)
        code = launch.wait(received)
        _end_descendants()
        launch.console.close()
        scratch.remove_for_ranks(exits.identify(psutil.Process()))
        received[:] = [number for number in received if number != exits.ABORTED]
        stops = [note.code for note in launch.console.notes if note.kind == "stopped"]
        if code:
            line = endings.last_line(launch.console.notes, code, next(iter(received), None))
            print("\n" * (not launch.console.at_line_start) + f"hvdrl: {line}", file=sys.stderr)
        if (
            launcher.requeue
            and {signal.SIGTERM, signal.SIGUSR1} & {*stops}
            and slurm.requeue(launcher.requeue)
        ):
            print(f"hvdrl: Slurm's job {launcher.requeue} is back in the queue.", file=sys.stderr)
        if received or code == 0 or (stops and launcher.nodes):  # Slurm signals the ranks themselves.
            break
        if restart < launcher.max_restarts:
            print(
                f"hvdrl: exit code {code}. Restart {restart + 1} of {launcher.max_restarts}.", file=sys.stderr
            )
    return 128 + received[0] if received else code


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
