"""Horovod's launcher, with its output left as the ranks wrote it. Takes the arguments of `horovodrun`."""

import os
import re
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

from hvdrl.base.patches import Patches
from hvdrl.host import endings
from hvdrl.host.children import die_with_parent
from hvdrl.host.endings import Note
from hvdrl.host.exits import SUPERVISOR
from hvdrl.install.target import built_with_mpi

_EXPORTS = "_HVDRL_EXPORTS"


def _copy_output(source: Any, destination: TextIO, *prefix: Any) -> None:
    """Horovod's own copier tags each line of a progress bar, and hangs on a byte that is not UTF-8."""
    while data := os.read(source.fileno(), 1 << 16):
        if hasattr(destination, "buffer"):
            destination.buffer.write(data)
        else:
            destination.write(data.decode(errors="replace"))
        destination.flush()
    source.close()


def _wait_aloud(original: Callable[..., Any], driver: Any, slots: int, min_hosts: int = 1) -> Any:
    """Horovod's elastic driver waits ten minutes for hosts, in silence."""
    hosts = f" on {min_hosts} hosts, to find their network. --network-interface skips that" * (min_hosts > 1)
    timer = threading.Timer(5, print, [f"hvdrl: waiting for {slots} slot(s){hosts}."], {"file": sys.stderr})
    timer.start()
    try:
        return original(driver, slots, min_hosts)
    finally:
        timer.cancel()


def _say_for_gloo(text: str) -> None:
    """Standard output is the script's, and `hvdrl run` says which rank ended the job."""
    if found := re.fullmatch(r"Process (\d+) exit with status code (-?\d+)\.", text):
        code = int(found[2])
        Note("died", int(found[1]), code if code > 0 else 128 - code).send()
    elif not text.startswith("Terminating remaining workers"):
        print(text, file=sys.stderr)


def _without_values(original: Callable[..., Any], command: str, env: dict[str, str]) -> Any:
    """Gloo's launcher would put each variable on the command line, which every user of the host can read."""
    from horovod.runner.common.util.env import is_exportable

    names = [name for name in env if is_exportable(name) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    os.environ.update(env)
    # Through `command`, a shell goes on after a variable that it holds read-only.
    os.environ[_EXPORTS] = "".join(f"command export {name}={shlex.quote(env[name])}\n" for name in names)
    for_slot = original(command, {})
    return lambda slot: for_slot(slot).replace("env ", f"env -u {_EXPORTS} ", 1)


def _with_variables(original: Callable[..., str], command: str, /, *args: Any, **kwargs: Any) -> str:
    """A rank on another host gets them through ssh's standard input."""
    reading = shlex.quote('eval "$(cat)" 2>/dev/null; ')
    return f"printenv {_EXPORTS} | {original(reading + command, *args, **kwargs)}"


def _exec_mpirun(original: Callable[..., NoReturn], shell: str, words: list[str], env: Any) -> NoReturn:
    """With no shell left in between, signals reach mpirun.

    But for SIGTERM: a scheduler sends that to every process, and mpirun would give the ranks two seconds to save.
    """
    command = shlex.split(words[-1].replace(" --tag-output", "", 1))
    if SUPERVISOR in env:
        die_with_parent(signal.SIGINT)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    # Inside a Slurm job, mpirun would count that job's tasks as the only slots.
    own = {"OMPI_MCA_ras": "^slurm", "OMPI_MCA_plm": "^slurm"} if "SLURM_JOB_ID" in env else {}
    original(shutil.which(command[0], path=env.get("PATH")) or command[0], command, {**own, **env})


def main() -> int:
    """Run the launcher, in a process of its own, and return the exit code of the first rank that failed."""
    from horovod.runner import launch

    die_with_parent(signal.SIGTERM)
    patches, succeeded = Patches(), threading.Event()
    deaths: list[Note] = []
    endings.send_to_launcher()
    endings.listen(deaths.append)
    _install(patches, succeeded.set)
    try:
        launch.run_commandline()
    except RuntimeError as error:
        # Under Gloo a rank's exit code comes only in the text of this error.
        if code := re.search(r"Exit code: (\d+)", str(error)):
            return next((note.code for note in deaths), int(code[1]))
        print(error, file=sys.stderr)
        return 1
    finally:
        patches.undo()
    # The elastic driver returns as usual when it has run out of hosts.
    return int("--min-np" in sys.argv and not succeeded.is_set())


def _install(patches: Patches, on_success: Callable[[], None]) -> None:
    from horovod.runner import gloo_run, launch
    from horovod.runner.common.util import safe_shell_exec
    from horovod.runner.elastic.driver import ElasticDriver
    from horovod.runner.elastic.registration import WorkerStateRegistry

    def record_success(original: Callable[..., Any], *arguments: Any) -> Any:
        on_success()
        return original(*arguments)

    patches.wrap(ElasticDriver, "wait_for_available_slots", _wait_aloud)
    patches.wrap(WorkerStateRegistry, "record_success", record_success)
    patches.wrap(os, "execve", _exec_mpirun)
    patches.replace(safe_shell_exec, "prefix_connection", _copy_output)
    patches.wrap(gloo_run, "_slot_info_to_command_fn", _without_values)
    patches.wrap(gloo_run, "get_remote_command", _with_variables)
    patches.replace(gloo_run, "print", _say_for_gloo)
    # Horovod would spend seconds importing torch to learn these. The ranks check its build anyway.
    patches.replace(
        launch, "mpi_built", lambda verbose=False: built_with_mpi() and bool(shutil.which("mpirun"))
    )
    patches.replace(launch, "gloo_built", lambda verbose=False: True)
