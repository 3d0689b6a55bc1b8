"""Starts real launches, each with a timeout, and knows which processes they left."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
HVDRL = [str(BIN / "hvdrl")]
WITHOUT_HVDRL = "import sys; sys.modules.update(hvdrl=None, horovod=None, mpi4py=None)\n"


def slow(*values):
    """A parameter that repeats a check in another setting."""
    return pytest.param(*values, marks=pytest.mark.slow)


def horovodrun(ranks, via="mpi"):
    """The command prefix and the variables for one of the ways that gradients travel: a launcher or a transport."""
    command = [str(BIN / "horovodrun"), "-np", str(ranks), *(["--gloo"] if via == "gloo" else [])]
    return [*command, sys.executable], {} if via in ("mpi", "gloo") else {"HVDRL_TRANSPORT": via}


def hvdrl_run(ranks, via="mpi"):
    flags = {"mpi": [], "gloo": ["--gloo"]}.get(via, ["--transport", via])
    return [*HVDRL, "run", "-np", str(ranks), *flags]


def gpu_variables(ranks):
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return {"CUDA_VISIBLE_DEVICES": visible, "HVDRL_SHARE_GPUS": str(count < ranks)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return name


@dataclass
class Ended:
    code: int
    out: str
    err: str
    at: float
    left: list[str]

    def __repr__(self):
        return f"exit code {self.code}\n--- stdout\n{self.out[-4000:]}\n--- stderr\n{self.err[-6000:]}"


class Launch:
    """Its processes are known by a mark in their environment, which they pass on to their children."""

    def __init__(self, command, folder, env=None):
        self._mark = uuid.uuid4().hex
        self._logs = [Path(folder).parent / f"{self._mark}.{name}" for name in ("out", "err")]
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("HVDRL_", "MLFLOW_", "PYTEST_"))}
        quiet = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
        }
        quiet["CUDA_VISIBLE_DEVICES"] = ""  # Only the GPU tests ask for one.
        with self._logs[0].open("wb") as out, self._logs[1].open("wb") as err:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env={**clean, **quiet, "LAUNCH_MARK": self._mark, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                # A suite that was started in the background ignores Ctrl-C, and so would its launches.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LAUNCH_MARK") == self._mark:
                    found.append(process)
        return found

    def output(self):
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def wait_for(self, path, timeout=90):
        deadline = time.monotonic() + timeout
        while not Path(path).exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise AssertionError(f"{path} never appeared: {self.wait(0.1)}")
            time.sleep(0.05)

    def wait(self, timeout=120, settle=2.0):
        """`settle` is how long processes may outlast the launcher before they count as left behind."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        at, code = time.time(), self.process.poll()
        deadline = time.monotonic() + settle
        while (alive := self.alive()) and time.monotonic() < deadline:
            time.sleep(0.1)
        left = []
        for process in alive:
            with suppress(psutil.Error):
                left.append(" ".join(process.cmdline()))
                process.kill()
        self.process.wait()
        ended = Ended(code, *(log.read_text(errors="replace") for log in self._logs), at, left)
        if code is None:
            raise TimeoutError(f"No end after {timeout} s: {ended}")
        return ended
