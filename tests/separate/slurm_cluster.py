"""A real Slurm with two nodes, each in network, host-name and mount namespaces of its own.

It is the system's, unless SLURM_ROOT names the root of another Debian, whose /usr the nodes then see above their own.
Its GPUs are entries in a table, which is all that Slurm knows of real ones.
"""

import os
import shlex
import subprocess
import time
from pathlib import Path

from tests.support.processes import BIN, Launch

NODES = {"node0": "10.97.0.1", "node1": "10.97.0.2"}
OTHER_ROOT = os.environ.get("SLURM_ROOT")
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
TmpFS=/run
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AuthInfo=cred_expire=5
KillWait=40
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node0 CPUs=4 Gres=gpu:small:2
NodeName=node1 CPUs=4 Gres=gpu:big:4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
GPUS = """
NodeName=node0 Name=gpu Type=small File={home}/gpu[0-1]
NodeName=node1 Name=gpu Type=big File={home}/gpu[0-3]
"""


class Cluster:
    """Every process of a job gets Slurm's signals, since it tracks them by their parents. There is no sshd."""

    def __init__(self, home, stack):
        programs = {name: f"/usr/sbin/{name}" for name in ("munged", "slurmctld", "slurmd")}
        found = [os.path.exists(f"{OTHER_ROOT or ''}{path}") for path in programs.values()]
        assert all(found), "Run: sudo apt-get install -y slurmctld slurmd munge"
        self._home, self._stack = home, stack
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home))
        (home / "gres.conf").write_text(GPUS.format(home=home))
        (home / "cgroup.conf").write_text("CgroupPlugin=disabled\n" if OTHER_ROOT else "")
        for number in range(4):
            (home / f"gpu{number}").symlink_to("/dev/null")
        (home / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{a} {name}\n" for name, a in NODES.items())
        )
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o400)
        self.env = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": f"{BIN}:/usr/bin:/bin", "HOME": str(home)}
        self.env |= {"OMPI_MCA_mpi_yield_when_idle": "1", "OMP_NUM_THREADS": "1"}
        self._pids = {name: self._start(name) for name in NODES}
        self.ask(
            "ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", self._pids["node1"]
        )
        for name, address in NODES.items():
            network = f"ip addr add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
            self.ask("sh", "-c", network, node=name)
            files = [f"--key-file={home}/key", "--seed-file=/run/munge/seed"]
            self._background([*self.on(name), programs["munged"], "--foreground", "--force", *files])
            self.wait(Path(f"/proc/{self._pids[name]}/root/run/munge/munge.socket.2").exists)
        self._background([*self.on("node0"), programs["slurmctld"], "-D"])
        for name in NODES:
            self._background([*self.on(name), programs["slurmd"], "-D"])
        self.wait(lambda: self.ask("sinfo", "-hN", "-pusual", "-o%T", check=False).split() == ["idle"] * 2)

    def on(self, node, folder=None):
        return [
            "nsenter",
            "-t",
            str(self._pids[node]),
            "--net",
            "--uts",
            "--mount",
            "env",
            "-C",
            str(folder or self._home),
        ]

    def ask(self, *command, node="node0", check=True):
        words = [*self.on(node), *map(str, command)]
        return subprocess.run(
            words, env=self.env, check=check, stdout=subprocess.PIPE, text=True, timeout=60
        ).stdout.strip()

    def launch(self, folder, *command, **env):
        return Launch([*self.on("node0", folder), *command], folder, self.env | env)

    def state(self, job):
        return self.ask("squeue", "-h", "--states=all", f"--jobs={job}", "-o%T")

    def wait(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "".join(
                log.read_text()[-1500:] for log in self._home.glob("*.log")
            )
            time.sleep(0.2)

    def _background(self, command):
        process = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _start(self, name):
        lines = [
            f"hostname {name}",
            'mount --bind "$1" /etc/hosts',
            "mount -t tmpfs tmpfs /run",
            "mkdir /run/munge",
        ]
        if OTHER_ROOT:
            root = shlex.quote(OTHER_ROOT)
            lines.append(f"mount -t overlay overlay -o lowerdir={root}/usr:/usr /usr")
            lines.append(f"plugins=$(echo /usr/lib/*/slurm-wlm) && mount --bind {root}$plugins $plugins")
        script = " && ".join([*lines, "echo", "exec sleep 3000"])
        holder = self._background(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, "sh", self._home / "hosts"]
        )
        assert holder.stdout.readline(), "This test needs root, to make namespaces."
        return holder.pid
