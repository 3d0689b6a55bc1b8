"""Starts the script once, up to where it parses its arguments, to learn what it takes. Its files are thrown away."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from hvdrl.experiment.grid import Point
from hvdrl.files.links import Links
from hvdrl.files.scope import untouched
from hvdrl.host import children
from hvdrl.host.trial import Trial
from hvdrl.intercept import trial
from hvdrl.intercept.parsers import Flag, Parser, Probe
from hvdrl.launcher.script import Script, run_code

_PATIENCE = 120
_FIRST = "_HVDRL_FIRST_POINT"


@contextmanager
def started(script: Script, first: Point) -> Iterator[Callable[[], Parser]]:
    """Gives a function that waits for the answer."""
    with tempfile.TemporaryDirectory(prefix="hvdrl-probe-", ignore_cleanup_errors=True) as folder:
        links, answer = Links(os.path.realpath(f"{folder}/files"), script.folder), Path(folder, "parser.json")
        links.lay()
        env = {name: value for name, value in os.environ.items() if name != "HVDRL_CHECKPOINT_DIR"}
        env |= {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "WANDB_MODE": "disabled"}
        env |= {"HVDRL_TRACKING": "false", **Trial(links.root, links.source, {}, {}).variables()}
        env |= {_FIRST: json.dumps(first), **script.variables()}
        command = [*children.python_command(__name__), str(answer)]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            command, cwd=links.root, env=env, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )

        def wait() -> Parser:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE)
            if not answer.exists():
                return Parser("unknown", [])
            kind, flags = json.loads(answer.read_text())
            return Parser(kind, [Flag(*flag) for flag in flags])

        try:
            yield wait
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    """The probe's own process. If the script fails, the first trials will show why."""
    script, first, answer = Script.inherited(), json.loads(os.environ[_FIRST]), Path(sys.argv[1])

    def done(parser: Parser) -> NoReturn:
        with untouched():
            answer.write_text(json.dumps(parser))
        os._exit(0)

    children.die_with_parent()
    trial.enter(0)
    sys.argv = [script.target, *script.arguments]
    probe = Probe(first, done)
    try:
        run_code(script)
    except BaseException as error:
        probe.finish(sure=isinstance(error, SystemExit) and not error.code)
    probe.finish()
