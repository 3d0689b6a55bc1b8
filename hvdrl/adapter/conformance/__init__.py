"""Checks that a library, with its adapter, keeps hvdrl's promises. Call `check_conformance` from a test."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from hvdrl.adapter.conformance.verdict import Record, Records, broken_promises
from hvdrl.host.children import python_command

_PROBE = Path(__file__).with_name("probe.py")


def check_conformance(
    library: str, script: str | os.PathLike[str], ranks: int = 2, timeout: float = 300
) -> None:
    """Raise `AssertionError`, with each promise that the adapter for `library` breaks.

    `library` is the adapter's name among the entry points. `script` is a file that imports the library and not
    hvdrl, and defines two functions. `train()` seeds itself, takes at least two optimizer steps, and saves an
    agent in the working directory. `load()` opens that agent again.

    The script runs five times: on `ranks` ranks, in a job of one process, in a process that cannot import hvdrl,
    on the ranks with `batch="split"`, and in one process on their samples. Each run is stopped after `timeout` seconds.
    """
    script = Path(script).resolve(strict=True)
    if ranks < 2:
        raise ValueError(f"ranks={ranks} cannot show that ranks agree. Use 2 or more.")
    with tempfile.TemporaryDirectory(prefix="hvdrl-conformance-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary)

        def run(mode: str, count: int = 1) -> list[Record]:
            return _run(root, mode, count, [library, str(script)], timeout)

        records = Records(run("ranks", ranks), *run("one"), *run("plain"))
        run("split", ranks)
        if any(root.glob("steps.*")):
            run("replay")
        findings = [text for path in root.glob("findings.json") for text in json.loads(path.read_text())[:3]]
    if broken := broken_promises(records) + [f"  the steps of one process: {text}" for text in findings]:
        raise AssertionError(f"The adapter for {library} does not conform.\n" + "\n".join(broken))


def _run(root: Path, mode: str, count: int, arguments: list[str], timeout: float) -> list[Record]:
    folder, log = root / mode, root / f"{mode}.log"
    folder.mkdir()
    launcher = [*python_command("hvdrl.intercept.horovodrun"), "-np", str(count)] if count > 1 else []
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HVDRL_", "MLFLOW_"))}
    env |= {
        "MLFLOW_TRACKING_URI": f"sqlite:///{root}/{mode}.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HVDRL_SHARE_GPUS": "1",
        "HVDRL_TRACKING": str(mode == "ranks"),
        "OMP_NUM_THREADS": "1",
    }
    with log.open("wb") as output:
        command = [*launcher, sys.executable, str(_PROBE), mode, *arguments]
        process = psutil.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        ending = f"exit code {code}" if (code := process.wait(timeout)) else ""
    except psutil.TimeoutExpired:
        ending = f"no end after {timeout:g} s"
        for started in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                started.kill()
    if ending:
        raise AssertionError(f"The {mode!r} run had {ending}:\n{log.read_text(errors='replace')[-6000:]}")
    paths = (path for rank in range(count) for path in root.glob(f"{mode}.{rank}.json"))
    return [Record(**json.loads(path.read_text())) for path in paths]
