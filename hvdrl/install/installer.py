"""Runs pip on this environment, also on one that was made without it, as uv makes them."""

import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from hvdrl.errors import SetupError
from hvdrl.install import failures

Say = Callable[[str], None]

PERCENT = re.compile(r"\[ *(\d+)%\]")


def command() -> list[str]:
    """Python ships a wheel of pip for `ensurepip`, which runs as it is. Nothing is added to the environment."""
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    folders = [Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")]
    if system_folder := sysconfig.get_config_var("WHEEL_PKG_DIR"):
        folders.append(Path(system_folder))
    for wheel in (wheel for folder in folders for wheel in folder.glob("pip-*.whl")):
        return [sys.executable, str(wheel / "pip")]
    raise SetupError(
        "Building Horovod needs pip, which neither this environment nor its Python has. Run: uv pip install pip"
    )


def run(*arguments: str | Path, log: Path, say: Say, variables: dict[str, str] | None = None) -> None:
    """Run pip with its output in the log, and show the compiler's progress in steps of a tenth."""
    shown = 0
    output = []
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            [*command(), *map(str, arguments)],
            env={**os.environ, **(variables or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            output.append(line)
            if (match := PERCENT.search(line)) and int(match[1]) // 10 > shown:
                shown = int(match[1]) // 10
                say(f"  compiling: {match[1]}%")
    if process.returncode:
        raise SetupError(
            "\n  ".join(
                [
                    f"`pip {arguments[0]}` failed:",
                    *failures.explain("".join(output)),
                    f"The whole log is {log}",
                ]
            )
        )
