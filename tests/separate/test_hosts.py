"""Two hosts that are network namespaces, joined by a veth pair and a real sshd. `make test-hosts` runs these.

Each host has its own name, and its own empty `saved` folder in place of a shared file system.
"""

import os
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.resume.support import saved_steps
from tests.support import tracking
from tests.support.processes import BIN, HVDRL, Launch, write_script

ADDRESSES = ["10.98.0.1", "10.98.0.2"]
SLOTS = ",".join(f"{address}:2" for address in ADDRESSES)
SCRIPT = """
import os, pathlib, socket, sys, time, torch, hvdrl

@hvdrl.distribute
def main():
    w = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    for step in hvdrl.resumable(int(sys.argv[1]), w=w, optimizer=optimizer):
        optimizer.zero_grad()
        (w * (1 + hvdrl.rank())).sum().backward()
        optimizer.step()
        assert hvdrl.gather(w.item()) == [-2.5 * (step + 1)] * 4
        if step == 5 and hvdrl.is_main():
            pathlib.Path("reached").touch()
        time.sleep(0.05)
    print(w.item(), *hvdrl.gather(socket.gethostname()))

main()
"""


class Hosts:
    def __init__(self, folder, stack):
        self.folder, self._keys, self._stack = folder, folder.parent, stack
        (folder / "saved").mkdir()
        self.pids = [self._start(number) for number in range(2)]
        self.run(0, f"ip link add eth0 type veth peer name eth0 netns {self.pids[1]}")
        for number, address in enumerate(ADDRESSES):
            self.run(number, f"ip addr add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up")
        self._start_sshd()

    def on(self, number):
        return [
            "nsenter",
            "-t",
            str(self.pids[number]),
            "--net",
            "--uts",
            "--mount",
            "env",
            "-C",
            self.folder,
        ]

    def run(self, number, line):
        subprocess.run([*self.on(number), "sh", "-c", line], check=True, timeout=30)

    def launch(self, *command):
        env = {"PATH": f"{self._keys}:{os.environ['PATH']}", "OMPI_MCA_mpi_yield_when_idle": "1"}
        return Launch([*self.on(0), *command], self.folder, env)

    def saved(self, number):
        return Path(f"/proc/{self.pids[number]}/root{self.folder}/saved")

    def ranks(self, number):
        """Every Python process in that host's network, however it was started."""
        own = os.readlink(f"/proc/{self.pids[number]}/ns/net")
        alive = [p for p in psutil.process_iter(["name", "status"]) if p.info["status"] != "zombie"]
        return [
            p for p in alive if "python" in p.info["name"] and os.readlink(f"/proc/{p.pid}/ns/net") == own
        ]

    def _background(self, command):
        process = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._stack.callback(process.kill)
        return process

    def _start(self, number):
        names = self._keys / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{a} host{n}\n" for n, a in enumerate(ADDRESSES)))
        lines = [f"hostname host{number}", 'mount --bind "$1" /etc/hosts', 'mount -t tmpfs tmpfs "$2"']
        lines += ["mount -t tmpfs tmpfs /run", "mkdir /run/sshd", "echo", "exec sleep 900"]
        namespaces = ["unshare", "--net", "--uts", "--mount"]
        holder = self._background(
            [*namespaces, "sh", "-c", " && ".join(lines), "sh", names, self.folder / "saved"]
        )
        assert holder.stdout.readline(), "This test needs root, to make namespaces."
        return holder.pid

    def _start_sshd(self):
        sshd, key = shutil.which("sshd", path="/usr/sbin:/usr/bin"), self._keys / "key"
        assert sshd, "Run: sudo apt-get install -y openssh-server"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        server = [
            f"AuthorizedKeysFile={key}.pub",
            "StrictModes=no",
            "PidFile=none",
            f"ListenAddress={ADDRESSES[1]}",
        ]
        self._background(
            [*self.on(1), sshd, "-D", "-f", os.devnull, "-h", key, *(f"-o{line}" for line in server)]
        )
        client = [
            "UserKnownHostsFile=/dev/null",
            "StrictHostKeyChecking=no",
            "LogLevel=error",
            "ConnectionAttempts=5",
        ]
        ssh = shlex.join(
            [shutil.which("ssh"), "-F", os.devnull, "-i", str(key), *(f"-o{line}" for line in client)]
        )
        (self._keys / write_script(self._keys, f'#!/bin/sh\nexec {ssh} "$@"\n', "ssh")).chmod(0o700)


@pytest.fixture
def hosts(folder):
    write_script(folder, SCRIPT)
    with ExitStack() as stack:
        yield Hosts(folder, stack)


def test_four_ranks_train_one_model_and_resume_from_either_hosts_disk(hosts, folder):
    (folder / "hostfile").write_text("".join(f"{address} slots=2\n" for address in ADDRESSES))
    command = [
        *HVDRL,
        "run",
        "--hostfile",
        "hostfile",
        "--checkpoint-dir",
        "saved",
        "--resume",
        "any",
        "train.py",
    ]
    first = hosts.launch(*command, "6").wait(settle=30)
    assert (first.code, first.out) == (0, "-15.0 host0 host0 host1 host1\n"), first
    assert [saved_steps(hosts.saved(number)) for number in range(2)] == [[6], [6]]
    hosts.run(0, "rm -r saved/*")
    second = hosts.launch(*command, "8").wait(settle=30)
    assert (second.out.split()[:1], "at step 6, from" in second.err) == (["-20.0"], True), second
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.params["hvdrl.hosts"]) == ("FINISHED", "2")


def test_under_horovodrun(hosts):
    ended = hosts.launch(BIN / "horovodrun", "-np", "4", "-H", SLOTS, BIN / "python", "train.py", "4").wait()
    assert (ended.code, "-10.0 host0 host0 host1 host1\n" in ended.out) == (0, True), ended


@pytest.mark.parametrize("flags", [[], ["--gloo"]], ids=["mpi", "gloo"])
def test_a_cut_link_ends_the_job_on_both_hosts(hosts, folder, flags):
    options = ["--network-interface", "eth0", "--timeout", "8", "--no-tracking", *flags]
    job = hosts.launch(*HVDRL, "run", "-H", SLOTS, *options, "train.py", "99999")
    job.wait_for(folder / "reached")
    assert len(hosts.ranks(1)) == 2
    cut = time.time()
    hosts.run(0, "ip link set eth0 down")
    ended = job.wait(timeout=90)
    assert (ended.code != 0, "timeout=8" in ended.err, ended.at - cut > 8) == (True, True, True), ended
    while hosts.ranks(0) or hosts.ranks(1):
        assert time.time() < cut + 90, (hosts.ranks(0), hosts.ranks(1))
        time.sleep(0.5)


def test_a_sweep_takes_both_hosts(hosts, folder):
    script = write_script(folder, "import socket; open('host', 'w').write(socket.gethostname())", "where.py")
    slots = ",".join(f"{address}:1" for address in ADDRESSES)
    ended = hosts.launch(*HVDRL, "sweep", "--seeds", "2", "-H", slots, script).wait(240)
    assert sorted(path.read_text() for path in folder.glob("sweeps/where/*/files/host")) == [
        "host0",
        "host1",
    ], ended
    assert (ended.code, len(tracking.family(folder)[1])) == (0, 2), ended


def test_gloo_takes_the_variables_to_the_other_host(hosts, folder):
    script = write_script(folder, "import os, hvdrl; print(hvdrl.gather(os.environ['ODD']))")
    ended = hosts.launch(
        "ODD=it's\n$(a) ü", *HVDRL, "run", "--gloo", "--no-tracking", "-H", SLOTS, script
    ).wait()
    assert (ended.code, ended.out) == (0, str(["it's\n$(a) ü"] * 4) + "\n"), ended
