"""Starts a benchmark's worker module under one of the launchers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

import hvdrl
from hvdrl.errors import HvdrlError
from hvdrl.host.children import python_command


def commands(launcher: str, ranks: int, module: str, *arguments: object) -> list[list[str]]:
    """`launcher` is "python" (that many unrelated processes), "torchrun" or "horovodrun"."""
    worker = ["-m", f"hvdrl.benchmarks.{module}", *map(str, arguments)]
    if launcher == "python":
        return [[sys.executable, *worker]] * ranks
    if launcher == "torchrun":
        local = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        return [[sys.executable, "-m", "torch.distributed.run", *local, *worker]]
    return [[*python_command("hvdrl.intercept.horovodrun"), "-np", str(ranks), sys.executable, *worker]]


class Launch:
    def __init__(self, lines: Sequence[Sequence[str]], folder: Path, env: Mapping[str, str]) -> None:
        self.folder = folder
        self._log = folder / "output.log"
        own = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "CUDA_VISIBLE_DEVICES": ""}
        own |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **env}
        with self._log.open("ab") as log:
            self.processes = [
                psutil.Popen(
                    line, cwd=folder, env=os.environ | own, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
                for line in lines
            ]

    def require_healthy(self) -> None:
        if any(process.poll() for process in self.processes):
            raise self.failure("failed")

    def failure(self, how: str) -> HvdrlError:
        return HvdrlError(f"A benchmark's launch {how}:\n{self._log.read_text(errors='replace')[-4000:]}")

    def wait(self, seconds: float) -> None:
        try:
            codes = [process.wait(seconds) for process in self.processes]
        except psutil.TimeoutExpired:
            raise self.failure(f"did not end in {seconds:g} s") from None
        if any(codes):
            raise self.failure("failed")

    def kill(self) -> None:
        for launcher in self.processes:
            with suppress(psutil.NoSuchProcess):
                for process in [launcher, *launcher.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


@contextmanager
def launched(lines: Sequence[Sequence[str]], env: Mapping[str, str] | None = None) -> Iterator[Launch]:
    with tempfile.TemporaryDirectory(prefix="hvdrl-bench-", ignore_cleanup_errors=True) as folder:
        launch = Launch(lines, Path(folder), env or {})
        try:
            yield launch
        finally:
            launch.kill()


def result_of(lines: Sequence[Sequence[str]], seconds: float = 1800) -> Any:
    """Run a worker to its end, and return what it passed to `report`."""
    with launched(lines) as launch:
        launch.wait(seconds)
        return json.loads((launch.folder / "result.json").read_text())


def visible_gpus() -> dict[str, str]:
    """For a launch that is to use them. The others see none."""
    every = ",".join(map(str, range(torch.cuda.device_count())))
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", every)}


def own_device(how: str) -> str:
    """In a worker. One that hvdrl did not start takes the GPU that hvdrl would have given it."""
    if how == "hvdrl" or not torch.cuda.is_available():
        return hvdrl.device() if how == "hvdrl" else "cpu:0"
    rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks on one GPU of one host.
    torch.cuda.set_device(rank % count)
    return f"cuda:{rank % count}"


def report(result: Any) -> None:
    """In a worker, on one rank."""
    Path("result.json").write_text(json.dumps(result))
