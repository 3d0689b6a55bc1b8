"""Starts the ranks as one step of a Slurm job, which needs no ssh and which hears Slurm's signals itself.

srun answers SIGTERM by killing its step at once. So it runs under a keeper that has left the job's tree of processes,
to which Slurm sends that signal. Slurm still ends the step, and both of them end with it.
"""

import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import psutil
from packaging.version import Version

from hvdrl.errors import SetupError
from hvdrl.host import slurm
from hvdrl.host.children import python_command
from hvdrl.host.endings import MARK, Note
from hvdrl.install.target import built_with_mpi

_GLOO = "_HVDRL_GLOO_PLACES"
_KILL = b"k"
_FLAGS = "--overlap --overcommit --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=0 --input=none"
# What an outer srun, salloc or sbatch has left for the next srun to read, and that would not fit this step.
_OF_ANOTHER_STEP = re.compile(
    r"PMIX?_|SLURM_(CPU_BIND|MEM_BIND|GPU_BIND|TRES_BIND|DISTRIBUTION|NTASKS|NPROCS|PTY_|MPI_TYPE|LABELIO|HINT"
    r"|EXACT|EXCLUSIVE|GRES$|GPUS$|GPUS_PER_|CPUS_PER_GPU|\w+_PER_TASK)"
)
_TASK_ENDED = re.compile(rb"^srun: error: \S+ tasks? (\d+)[\d,-]*: (?:Exited with exit code (\d+)|(.*))")
_NOT_LAUNCHED = re.compile(rb"srun: error: .*launch failed")
_NOISE = re.compile(
    rb"srun: (forcing job term|Job step aborted|launch/slurm: _step_signal|Terminating|cluster configuration lacks)"
)


class Step:
    """The supervisor's end. It has what the supervisor needs of a `Popen`."""

    def __init__(
        self,
        hosts: Mapping[str, int],
        gpus: Mapping[str, int],
        gloo: bool,
        command: Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        gloo = gloo or not built_with_mpi() or "pmix" not in slurm.ask("srun", "--mpi=list")
        flags = [*placing(hosts), *gpu_request(hosts, gpus, slurm.release)]
        status, reporting = os.pipe()
        kept = {name: value for name, value in env.items() if not _OF_ANOTHER_STEP.match(name)}
        self._keeper = subprocess.Popen(
            [*python_command(__name__), json.dumps([hosts, flags, gloo, command]), str(reporting)],
            env=kept,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[reporting],
            start_new_session=True,
        )
        os.close(reporting)
        self._keeper.wait()
        self._status, self._code = open(status, "rb"), None  # noqa: SIM115
        self.stderr = self._keeper.stderr

    def poll(self) -> int | None:
        if self._code is None and select.select([self._status], [], [], 0)[0]:
            with self._status:
                self._code = int(self._status.read() or 1)  # type: ignore[assignment]
        return self._code

    def ask_ranks(self, step: str, number: int) -> None:
        """Slurm refuses once it is ending the job, and has then signalled the ranks itself."""
        with suppress(SetupError):
            slurm.ask("scancel", f"--signal={signal.Signals(number).name.removeprefix('SIG')}", step)

    def kill(self) -> None:
        assert self._keeper.stdin is not None
        with suppress(OSError):
            os.write(self._keeper.stdin.fileno(), _KILL)


def main() -> int:
    """The keeper. Its first process returns at once."""
    if os.fork():
        return 0
    (hosts, flags, gloo, command), status = json.loads(sys.argv[1]), int(sys.argv[2])
    words = ["srun", *_FLAGS.split(), *flags, f"--mpi={'none' if gloo else 'pmix'}"]
    env = os.environ | (_start_rendezvous(hosts) if gloo else {})
    with subprocess.Popen(
        [*words, *command], env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as srun:
        assert srun.stderr is not None
        for data in _follow(srun, srun.stderr):
            with suppress(OSError):
                os.write(2, data)
    with suppress(OSError):
        os.write(status, str(srun.returncode).encode())
    os._exit(0)


def placing(hosts: Mapping[str, int]) -> list[str]:
    """srun's flags for these ranks on each node. It refuses `--nodes` beside such a list."""
    nodes = [node for node, count in hosts.items() for _ in range(count)]
    return [f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}", "--distribution=arbitrary"]


def gpu_request(
    hosts: Mapping[str, int], gpus: Mapping[str, int], release: Callable[[], Version]
) -> list[str]:
    """A step that names no GPUs asks for those of the whole job, and `--gpus` can leave some nodes short."""
    counts = {node: gpus.get(node, 0) for node in hosts}
    least = min(counts.values())
    if least >= max(hosts.values()) or any(counts[node] < ranks for node, ranks in hosts.items()):
        return [f"--gpus-per-node={least}"] if least else []
    # NCCL wants the ranks of a node to see each other's GPUs. With that flag, Slurm 22.05 shows them none.
    return ["--gpus-per-task=1", *["--gpu-bind=none"] * (release() >= Version("24.11"))]


def take_place() -> None:
    """In a rank of a step that meets through Gloo: set the variables that Horovod's launcher would."""
    if (word := os.environ.pop(_GLOO, None)) is None:
        return
    address = os.environ["SLURM_LAUNCH_NODE_IPADDR"]
    os.environ.update(json.loads(word)[int(os.environ["SLURM_PROCID"])], HOROVOD_GLOO_RENDEZVOUS_ADDR=address)
    os.environ.setdefault("HOROVOD_GLOO_IFACE", _interface_towards(address))


def _interface_towards(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # It sends nothing.
        own = probe.getsockname()[0]
    return next(
        (name for name, found in psutil.net_if_addrs().items() if own in [a.address for a in found]), "lo"
    )


def _start_rendezvous(hosts: Mapping[str, int]) -> dict[str, str]:
    from horovod.runner import gloo_run
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    from horovod.runner.http.http_server import RendezvousServer

    slots = get_host_assignments([HostInfo(*host) for host in hosts.items()], sum(hosts.values()))
    port = (server := RendezvousServer()).start()
    server.init(slots)
    return {
        _GLOO: json.dumps([gloo_run.create_slot_env_vars(slot) for slot in slots]),
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
    }


def _follow(srun: "subprocess.Popen[Any]", output: IO[bytes]) -> Iterator[bytes]:
    """srun's standard error, with a note for each rank's bad end. If the supervisor goes, the ranks save and end."""
    sources, held, launched = [output.fileno(), 0], b"", True
    while True:
        ready = select.select(sources, [], [])[0]
        if 0 in ready:
            srun.send_signal(signal.SIGTERM if (order := os.read(0, 1)) == _KILL else signal.SIGUSR1)
            sources = sources if order else sources[:1]
        if output.fileno() in ready:
            if not (data := os.read(output.fileno(), 1 << 16)):
                yield held
                return
            *lines, held = (held + data).split(b"\n")
            launched = launched and not any(map(_NOT_LAUNCHED.match, lines))  # Then srun kills the others.
            yield b"".join((_translated if launched else bytes)(line + b"\n") for line in lines)
            if not b"srun: ".startswith(held[:6]):
                yield held
                held = b""


def _translated(line: bytes) -> bytes:
    if found := _TASK_ENDED.match(line):
        names = {signal.strsignal(number): 128 + number for number in signal.valid_signals()}
        code = int(
            found[2] or names.get(found[3].decode(errors="replace").removesuffix(" (core dumped)"), 137)
        )
        return MARK + json.dumps(Note("died", int(found[1]), code)).encode() + b"\n"
    return b"" if _NOISE.match(line) else line
