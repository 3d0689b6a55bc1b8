"""Horovod's launcher, with its output left as the ranks wrote it. Takes the arguments of `horovodrun`."""

import os
import re
import shutil
import signal
import sys
from functools import partial
from typing import Any, NoReturn, TextIO

from hvdrl.comm.children import die_with_parent


def _copy_output(source: Any, destination: TextIO, *prefix: Any) -> None:
    """Horovod's own copier tags each line of a progress bar, and hangs on a byte that is not UTF-8."""
    while data := os.read(source.fileno(), 1 << 16):
        if hasattr(destination, "buffer"):
            destination.buffer.write(data)
        else:
            destination.write(data.decode(errors="replace"))
        destination.flush()
    source.close()


def main() -> int:
    from horovod.runner import gloo_run, launch
    from horovod.runner.common.util import safe_shell_exec

    execve = os.execve

    def exec_mpirun(shell: str, arguments: list[str], environment: dict[str, str]) -> NoReturn:
        # With no shell left in between, signals reach mpirun.
        execve(shell, [*arguments[:-1], f"exec {arguments[-1].replace(' --tag-output', '', 1)}"], environment)

    die_with_parent(signal.SIGTERM)
    os.execve = exec_mpirun  # type: ignore[assignment]
    safe_shell_exec.prefix_connection = _copy_output
    gloo_run.print = partial(print, file=sys.stderr)  # Standard output is the script's.
    # Horovod would spend seconds importing torch to learn these. The ranks check its build anyway.
    launch.mpi_built = lambda verbose=False: shutil.which("mpirun") is not None
    launch.gloo_built = lambda verbose=False: True
    try:
        launch.run_commandline()
    except RuntimeError as error:
        # Under Gloo a rank's exit code comes only in the text of this error.
        code = re.search(r"Process name: (\d+)\nExit code: (\d+)", str(error))
        print(f"hvdrl: rank {code[1]} exited with code {code[2]}." if code else error, file=sys.stderr)
        return int(code[2]) if code else 1
    return 0
