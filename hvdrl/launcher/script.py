"""Runs a script or a module as `python` would, inside a job."""

import atexit
import base64
import builtins
import gc
import importlib
import json
import os
import runpy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from hvdrl.base.credentials import without_credentials
from hvdrl.errors import Failure, Preempted, RankFailedError
from hvdrl.host import endings, scratch
from hvdrl.host.endings import Note
from hvdrl.host.placement import placement
from hvdrl.intercept import trial
from hvdrl.launcher import srun
from hvdrl.options import Options
from hvdrl.report import sender

_VARIABLE = "_HVDRL_SCRIPT"


class Script(NamedTuple):
    """What `hvdrl run` passes to each rank."""

    target: str
    is_module: bool
    arguments: list[str]
    options: Mapping[str, Any]
    folder: str

    def encode(self) -> str:
        """As one plain word, which neither horovodrun, mpirun nor a shell will reinterpret."""
        return base64.b32encode(json.dumps(self).encode()).decode()

    @classmethod
    def decode(cls, word: str) -> "Script":
        return cls(*json.loads(base64.b32decode(word)))

    def variables(self) -> dict[str, str]:
        """For a child. On its command line, every user of the host could read the script's arguments."""
        return {_VARIABLE: self.encode()}

    @classmethod
    def inherited(cls) -> "Script":
        return cls.decode(os.environ[_VARIABLE])


def run(script: Script, rank: int, execute: Callable[[Script], object] | None = None) -> None:
    """Run the script in this process, or else call `execute` in its place."""
    _load(script, rank)
    trial.enter(rank)
    from hvdrl.job import open_jobs

    sys.argv = [script.target, *script.arguments]
    sys.orig_argv = [sys.executable, *["-m"] * script.is_module, *sys.argv]
    try:
        with ExitStack() as stack:
            with _not_collecting():  # Several ranks load torch's compiler here.
                stack.enter_context(open_jobs.running(script.options))
            Note(
                "started", rank, 0, "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(defaultdict(str, os.environ))
            ).send()
            namespace = (execute or run_code)(script)  # Kept, so that the job's last check sees its models.
        del namespace
    except RankFailedError as error:
        sys.exit(Failure.of(error).exit_code)  # Whichever rank exits first, the code is the script's.


def run_here(script: Script, run: Callable[[Script, int], None] = run) -> None:
    """For `hvdrl run` with no launcher of its own. The last line comes after Python's own account of an error."""
    rank, notes = placement().rank, list[Note]()
    ended: list[BaseException] = []

    def say() -> None:
        if ended:
            print(f"hvdrl: {endings.last_line(notes, 1, None)}", file=sys.stderr)

    if placement().size == 1:
        endings.listen(notes.append)
        atexit.register(say)
    try:
        run(script, rank)
    except (Exception, KeyboardInterrupt, Preempted) as error:
        ended.append(error)
        if isinstance(error, KeyboardInterrupt):
            notes.append(Note("stopped", rank))
            sys.exit(Failure.of(error).exit_code)
        notes.append(Note("failed", rank, 1, without_credentials(Failure.of(error).summary)))
        raise


def main(run: Callable[[Script, int], None] = run) -> None:
    """A rank's entry point under `hvdrl run -np N`."""
    endings.send_to_launcher()
    scratch.enter_rank()
    try:
        _run_as_rank(Script.inherited(), run)
    except KeyboardInterrupt as error:  # This rank may still be importing torch.
        sys.exit(Failure.of(error).exit_code)
    except Exception as error:  # The job notes its own errors. This one may be from before it opened.
        Note("failed", placement().rank, 1, without_credentials(Failure.of(error).summary)).send()
        raise


def _run_as_rank(script: Script, run: Callable[[Script, int], None]) -> None:
    srun.take_place()
    _load(script, placement().rank)
    from hvdrl.comm import elastic
    from hvdrl.intercept import debugger

    if os.path.isdir(script.folder):
        os.chdir(script.folder)  # Gloo's launcher loses a folder with a space in its name.
    if elastic.is_launch():
        elastic.join()
    debugger.install(placement().rank)
    try:
        run(script, placement().rank)
    except Preempted as stop:
        if stop.number:
            raise
        elastic.rejoin()


def _load(script: Script, rank: int) -> None:
    """torch, while rank 0's writer loads MLflow."""
    if "hvdrl.job.open_jobs" not in sys.modules:
        if rank == 0 and script.options.get("tracking", Options.from_environment().tracking):
            sender.warm_up()
        with _not_collecting():
            importlib.import_module("hvdrl.job.open_jobs")


@contextmanager
def _not_collecting() -> Iterator[None]:
    """Around imports. The garbage collector would only slow them, and go through their objects again at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_code(script: Script) -> dict[str, Any]:
    """With no job around it."""
    if script.is_module:
        sys.path.insert(0, os.getcwd())
        return runpy.run_module(script.target, run_name="__main__", alter_sys=True)
    if not os.path.isfile(script.target) or script.target.endswith((".zip", ".pyz", ".pyc")):
        return runpy.run_path(script.target, run_name="__main__")
    # Not runpy, which takes `__main__` away again before exit handlers and threads have finished with it.
    path = os.path.abspath(script.target)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    return vars(module)
