"""Horovod's launcher, with its output left as the ranks wrote it. Takes the arguments of `horovodrun`."""

import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TextIO

from hvdrl.comm.children import die_with_parent
from hvdrl.install.target import built_with_mpi


def _copy_output(source: Any, destination: TextIO, *prefix: Any) -> None:
    """Horovod's own copier tags each line of a progress bar, and hangs on a byte that is not UTF-8."""
    while data := os.read(source.fileno(), 1 << 16):
        if hasattr(destination, "buffer"):
            destination.buffer.write(data)
        else:
            destination.write(data.decode(errors="replace"))
        destination.flush()
    source.close()


def _saying_why(wait: Callable[..., Any]) -> Callable[..., Any]:
    """Horovod's elastic driver waits ten minutes for hosts, in silence."""

    def wait_aloud(driver: Any, slots: int, min_hosts: int = 1) -> Any:
        hosts = f" on {min_hosts} hosts, to find their network. --network-interface skips that" * (
            min_hosts > 1
        )
        timer = threading.Timer(
            5, print, [f"hvdrl: waiting for {slots} slot(s){hosts}."], {"file": sys.stderr}
        )
        timer.start()
        try:
            return wait(driver, slots, min_hosts)
        finally:
            timer.cancel()

    return wait_aloud


def main() -> int:
    from horovod.runner import gloo_run, launch
    from horovod.runner.common.util import safe_shell_exec
    from horovod.runner.elastic.driver import ElasticDriver
    from horovod.runner.elastic.registration import WorkerStateRegistry

    execve = os.execve

    def exec_mpirun(shell: str, arguments: list[str], environment: dict[str, str]) -> NoReturn:
        # With no shell left in between, signals reach mpirun.
        execve(shell, [*arguments[:-1], f"exec {arguments[-1].replace(' --tag-output', '', 1)}"], environment)

    record_success, succeeded = WorkerStateRegistry.record_success, []

    def note_success(*arguments: Any) -> Any:
        succeeded.append(True)
        return record_success(*arguments)

    die_with_parent(signal.SIGTERM)
    ElasticDriver.wait_for_available_slots = _saying_why(ElasticDriver.wait_for_available_slots)
    WorkerStateRegistry.record_success = note_success
    os.execve = exec_mpirun  # type: ignore[assignment]
    safe_shell_exec.prefix_connection = _copy_output
    gloo_run.print = partial(print, file=sys.stderr)  # Standard output is the script's.
    # Horovod would spend seconds importing torch to learn these. The ranks check its build anyway.
    launch.mpi_built = lambda verbose=False: built_with_mpi() and shutil.which("mpirun") is not None
    launch.gloo_built = lambda verbose=False: True
    try:
        launch.run_commandline()
    except RuntimeError as error:
        # Under Gloo a rank's exit code comes only in the text of this error.
        code = re.search(r"Process name: (\S+)\nExit code: (\d+)", str(error))
        print(f"hvdrl: rank {code[1]} exited with code {code[2]}." if code else error, file=sys.stderr)
        return int(code[2]) if code else 1
    # The elastic driver returns as usual when it has run out of hosts.
    return int("--min-np" in sys.argv and not succeeded)
