"""Starts Horovod's launcher, passes signals on to it, and sees that no process of the job is left."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import psutil

from hvdrl.comm.children import adopt_orphans
from hvdrl.errors import SetupError
from hvdrl.launch.script import Script
from hvdrl.report.run import WRITER

_WRITER_SECONDS = 12


def python_command(module: str) -> list[str]:
    """Calls a module's `main`, without the working directory on `sys.path`."""
    return [sys.executable, "-c", f"import sys; del sys.path[0]; from {module} import main; sys.exit(main())"]


def supervise(script: Script, ranks: int, launcher_arguments: list[str]) -> int:
    """Returns the job's exit code."""
    if find_spec("horovod") is None:
        raise SetupError(
            "Horovod is not installed. Run `hvdrl install-horovod`, which builds it for your torch."
        )
    command = [
        *python_command("hvdrl.comm.launcher"),
        *("-np", str(ranks), *launcher_arguments),
        *python_command("hvdrl.launch.script"),
        script.encode(),
    ]
    # The ranks' stderr is a pipe, so a progress bar learns the terminal's width from here.
    width = {"COLUMNS": str(shutil.get_terminal_size().columns)} if sys.stderr.isatty() else {}
    adopt_orphans()
    launcher = subprocess.Popen(command, env=width | dict(os.environ), start_new_session=True)
    received = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        launcher.send_signal(signal.SIGTERM if len(received) == 1 else signal.SIGKILL)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, pass_on)
    code = launcher.wait()
    _end_descendants()
    return 128 + received[0] if received else code if code >= 0 else 128 - code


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
