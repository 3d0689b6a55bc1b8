"""Runs a command on ranks that are network namespaces, behind delayed links. Arguments: hosts, ms, command.

It must be started in namespaces of its own, as `network.py` does. Leaving them removes all that it made.
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

_AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec "$host" unshare --uts sh -c "hostname host${host##*.}; $*"
"""


def _run(line: str) -> None:
    subprocess.run(shlex.split(line), check=True, timeout=30)


def _add_host(number: int, delay: float) -> str:
    """Two taps joined by vde's `wirefilter`, which needs no netem in the kernel."""
    address, inner, outer = f"10.99.0.{number + 2}", f"in{number}", f"out{number}"
    for tap in (inner, outer):
        _run(f"ip tuntap add {tap} mode tap")
    _run(f"vde_switch --daemon --hub --tap {inner} --sock /run/wire{number}")
    wire = ["wirefilter", "-v", f"/run/wire{number}:tap://{outer}", "-d", str(delay)]
    _wires.append(subprocess.Popen(wire, stdin=subprocess.PIPE))
    time.sleep(0.5)
    _run(f"ip link set {outer} master switch up")
    _run(f"ip netns add {address}")
    _run(f"ip link set {inner} netns {address}")
    for setting in (f"addr add {address}/24 dev {inner}", f"link set {inner} up", "link set lo up"):
        _run(f"ip -n {address} {setting}")
    return address


def main(hosts: int, delay: float, command: list[str]) -> int:
    _run("mount -t tmpfs tmpfs /run")
    for setting in ("link set lo up", "link add switch up type bridge", "addr add 10.99.0.1/24 dev switch"):
        _run(f"ip {setting}")
    addresses = [_add_host(number, delay / 2) for number in range(hosts)]  # A packet crosses two links.
    agent = Path("agent.sh").absolute()
    agent.write_text(_AGENT)
    agent.chmod(0o700)
    settings = {"plm_rsh_agent": agent, "plm_rsh_no_tree_spawn": 1, "mpi_yield_when_idle": 1}
    env = os.environ | {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}
    mpirun = ["mpirun", "--allow-run-as-root", "-bind-to", "none", "-H", ",".join(addresses)]
    return subprocess.run([*mpirun, *command], env=env, check=False).returncode


_wires: list[subprocess.Popen[bytes]] = []  # Each ends when its input is closed.

if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
