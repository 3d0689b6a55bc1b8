"""Runs a script or a module as `python` would, inside a job."""

import base64
import builtins
import json
import os
import runpy
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from hvdrl.errors import Failure, Preempted, RankFailedError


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


def run(script: Script) -> None:
    """Run the script in this process."""
    from hvdrl.job import open_jobs

    sys.argv = [script.target, *script.arguments]
    sys.orig_argv = [sys.executable, *["-m"] * script.is_module, *sys.argv]
    try:
        with open_jobs.running(script.options):
            namespace = _execute(script)  # Kept, so that the job's last check sees the script's models.
        del namespace
    except RankFailedError as error:
        sys.exit(Failure.of(error).exit_code)  # Whichever rank exits first, the code is the script's.


def main() -> None:
    """A rank's entry point under `hvdrl run -np N`."""
    from hvdrl.comm import elastic

    script = Script.decode(sys.argv[1])
    if os.path.isdir(script.folder):
        os.chdir(script.folder)  # Gloo's launcher loses a folder with a space in its name.
    if elastic.is_launch():
        elastic.join()
    try:
        run(script)
    except Preempted as stop:
        if stop.number:
            raise
        elastic.rejoin()


def _execute(script: Script) -> dict[str, Any]:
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
