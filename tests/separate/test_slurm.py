"""The usual ways to start and to end a job, on a real Slurm. `make test-slurm` runs these."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import pexpect
import pytest

from tests.resume.support import saved_steps
from tests.separate.slurm_cluster import Cluster
from tests.support import tracking
from tests.support.processes import ROOT, write_script

SCRIPT = """
import os, pathlib, socket, sys, time, torch, hvdrl

@hvdrl.distribute
def main():
    w = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    for step in hvdrl.resumable(20, w=w, optimizer=optimizer):
        optimizer.zero_grad()
        (w * (1 + hvdrl.rank())).sum().backward()
        optimizer.step()
        assert hvdrl.gather(w.item()) == [-(hvdrl.size() + 1) / 2 * (step + 1)] * hvdrl.size()
        hvdrl.log({"w": w.item()}, step)
        if step == 5 and hvdrl.rank() == 1:
            exec(os.environ.get("EVENT", ""))
    print("ranks", *hvdrl.gather(socket.gethostname()))

main()
"""
# The step goes on for longer than mpirun or srun would wait, once the test has had Slurm signal it.
BUSY = """
hvdrl.local(pathlib.Path("reached")).touch()
while not os.path.exists(hvdrl.local(pathlib.Path("signalled"))):
    time.sleep(0.1)
time.sleep(12)
"""
QUIET = {"HVDRL_TRACKING": "0"}


@pytest.fixture(scope="module")
def daemons():
    with ExitStack() as stack:
        yield Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))), stack)


@pytest.fixture
def cluster(daemons, folder):
    write_script(folder, SCRIPT)
    yield daemons
    daemons.ask("scancel", "--user=root")
    daemons.wait(lambda: not daemons.ask("squeue", "-h"))


def submit(cluster, folder, *words, **env):
    ended = cluster.launch(
        folder, "sbatch", "--parsable", "--output=out", "--open-mode=append", *words, **env
    ).wait(settle=0)
    assert ended.code == 0, ended
    return ended.out.strip()


def batch(cluster, folder, flags, line, **env):
    job = submit(cluster, folder, *flags.split(), "--wrap", line, **QUIET | env)
    cluster.wait(lambda: cluster.state(job) in ("COMPLETED", "FAILED"))
    return cluster.state(job), (folder / "out").read_text()


def hosts(output):
    return [line.split()[1:] for line in output.splitlines() if line.startswith("ranks ")]


@pytest.mark.parametrize(
    ("flags", "line", "expected"),
    [
        ("-n1 -c4", "hvdrl run -np 4 train.py", "node0 node0 node0 node0"),
        ("-N2 --ntasks-per-node=2", "hvdrl run train.py", "node0 node0 node1 node1"),
        ("-N2 -c2", "hvdrl run -np 3 --gloo train.py", "node0 node0 node1"),
        ("-N2 --ntasks-per-node=2", "srun --mpi=pmix python train.py", "node0 node0 node1 node1"),
        ("-n4", "srun --mpi=pmix hvdrl run train.py", "node0 node0 node0 node0"),
    ],
)
def test_one_job_on_the_allocation(cluster, folder, flags, line, expected):
    state, output = batch(cluster, folder, flags, line)
    assert (state, hosts(output), "Warning" in output) == ("COMPLETED", [expected.split()], False), output


# There are no real GPUs, so each rank notes those that Slurm has shown it, and hides them before hvdrl starts.
NOTE_GPUS = """
import os
if "SLURM_STEP_ID" in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
    os.environ["SHOWN"] = os.environ.pop("CUDA_VISIBLE_DEVICES")
"""
SHOW_GPUS = """
import os, socket, hvdrl
ranks = hvdrl.gather((socket.gethostname(), os.environ["SHOWN"].split(",")))
print("ranks", *(f"{host}:{len({gpu for h, shown in ranks if h == host for gpu in shown})}" for host, _ in ranks))
"""


@pytest.mark.parametrize(
    ("asking", "flags", "expected"),
    [
        ("sbatch --gpus=6", "", "node0:2 node0:2 node1:4 node1:4 node1:4 node1:4"),
        ("sbatch --gpus=6", "-np 2", "node0:2 node0:2"),
        ("salloc --gpus=big:3", "", "node1:3 node1:3 node1:3"),
        ("salloc -N2 --gpus-per-node=1", "", "node0:1 node1:1"),
        ("sbatch -N2 --gres=gpu:2", "-H node1:2", "node1:2 node1:2"),
        ("sbatch -N1 -n2 -wnode1 --gpus-per-task=1", "", "node1:2 node1:2"),
    ],
)
def test_a_rank_for_each_gpu_of_each_node(cluster, folder, asking, flags, expected):
    write_script(folder, NOTE_GPUS, "site/sitecustomize.py")
    line = f"hvdrl run {flags} {write_script(folder, SHOW_GPUS)}"
    command, _, wanted = asking.partition(" ")
    if command == "sbatch":
        _, output = batch(cluster, folder, wanted, line, PYTHONPATH=str(folder / "site"))
    else:
        ended = cluster.launch(
            folder, *f"{asking} {line}".split(), PYTHONPATH=str(folder / "site"), **QUIET
        ).wait()
        output = ended.out + ended.err
    assert hosts(output) == [expected.split()], output


@pytest.mark.parametrize("command", ["python", "hvdrl run"])
def test_tasks_that_cannot_meet_are_refused(cluster, folder, command):
    state, output = batch(cluster, folder, "-n4", f"srun -n4 {command} train.py")
    assert (state, hosts(output), "Use `srun --mpi=pmix`" in output) == ("FAILED", [], True), output


def test_an_interactive_shell_with_a_breakpoint_and_ctrl_c(cluster, folder):
    words = [*cluster.on("node0", folder), "srun", "--mpi=pmix", "-c2", "--pty", "bash", "--norc"]
    shell = pexpect.spawn(
        words[0], words[1:], 90, env=cluster.env | QUIET | {"PS1": "ready> "}, encoding="utf-8"
    )
    try:
        for typed, shown in [
            ("EVENT='breakpoint()' hvdrl run -np 2 train.py", "(Pdb, rank 1)"),
            ("continue", "ranks node0 node0"),
            (
                "EVENT='print(6 * 7, file=sys.stderr); time.sleep(60)' hvdrl run -np 2 train.py; echo code $?",
                "] 42",
            ),
            ("\x03", "Ctrl-C ended the job on all ranks"),
            ("echo next", "next"),
        ]:
            shell.sendline(typed)
            shell.expect_exact(shown)
    finally:
        shell.close(force=True)


@pytest.mark.parametrize(
    ("event", "last"),
    [("1 / 0", "rank 1 failed: ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "rank 1 was killed")],
)
def test_a_failure_on_the_other_node_ends_the_job(cluster, folder, event, last):
    state, output = batch(cluster, folder, "-N2", "hvdrl run train.py", EVENT=event)
    assert (state, last in output.splitlines()[-1]) == ("FAILED", True), output


def example(folder):
    """On nodes with no GPU."""
    text = (
        (ROOT / "examples/slurm_requeue.sh").read_text().replace("--gpus-per-node=4", "--ntasks-per-node=1")
    )
    return write_script(folder, text, "job.sh")


@pytest.mark.parametrize("shell", ["exec", ""])
def test_scancel_leaves_time_to_save(cluster, folder, shell):
    line = f"{shell} hvdrl run --requeue --checkpoint-dir saved train.py; exit $?"
    job = submit(cluster, folder, "-N2", "--wrap", line, EVENT=BUSY)
    cluster.wait((folder / "reached").exists)
    cluster.ask("scancel", job)
    (folder / "signalled").touch()
    cluster.wait(lambda: cluster.state(job) == "CANCELLED")
    assert [step > 5 for step in saved_steps(folder / "saved")] == [True], (folder / "out").read_text()
    assert [run.info.status for run in tracking.runs(folder)] == ["KILLED"]


@pytest.mark.parametrize("cause", ["preemption", "time limit"])
def test_the_example_is_requeued_into_the_same_run(cluster, folder, cause):
    job = submit(cluster, folder, "--cpus-per-task=4", example(folder), "train.py", EVENT=BUSY)
    cluster.wait((folder / "reached").exists)
    if cause == "preemption":
        submit(cluster, folder, "-N2", "--exclusive", "--partition=urgent", "--wrap", "true")
    else:
        cluster.ask("scancel", "--signal=USR1", job)  # What `--signal=USR1@180` sends.
    (folder / "signalled").touch()
    cluster.wait(lambda: cluster.state(job) in ("COMPLETED", "FAILED", "PREEMPTED"), 240)
    output = (folder / "out").read_text()
    assert (cluster.state(job), hosts(output), "resumed" in output) == (
        "COMPLETED",
        [["node0", "node1"]],
        True,
    ), output
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.tags["hvdrl.resumes"]) == ("FINISHED", "1")
    assert tracking.curve(folder, run, "w") == [(step, -1.5 * (step + 1)) for step in range(20)]


def test_a_sweep_takes_both_nodes(cluster, folder):
    state, output = batch(cluster, folder, "-N2", "hvdrl sweep --seeds 2 train.py")
    logs = "".join(path.read_text() for path in folder.glob("sweeps/train/*/output.log"))
    assert (state, sorted(hosts(logs))) == ("COMPLETED", [["node0"], ["node1"]]), output + logs
