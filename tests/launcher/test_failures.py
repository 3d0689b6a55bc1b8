"""A failure on any rank ends the job soon, names the rank, and leaves no process."""

import re
import signal
import time

import pytest

from tests.support import tracking
from tests.support.processes import Launch, horovodrun, hvdrl_run, slow, write_script

PROMISED_SECONDS = 15
LOOP = """
import multiprocessing, os, pathlib, sys, time, torch, hvdrl

def main():
    multiprocessing.Process(target=time.sleep, args=(600,), daemon=True).start()
    w = torch.zeros(1, requires_grad=True)
    optimizer, other = torch.optim.SGD([w], lr=1), torch.optim.SGD([w], lr=2)
    for step in range(1, 6):
        (w * (1 + hvdrl.rank())).sum().backward()
        if step == 3 and hvdrl.rank() == 1:
            hvdrl.local(pathlib.Path("fault")).touch()
            {fault}
        if step == 3 and hvdrl.rank() == 0:
            {meanwhile}
        optimizer.step()

hvdrl.distribute(main)()
"""


def script(folder, fault, meanwhile="pass"):
    return write_script(folder, LOOP.format(fault=fault, meanwhile=meanwhile))


def assert_ended_in_time(ended, folder):
    assert (ended.code != 0, ended.left) == (True, []), ended
    assert ended.at - (folder / "fault").stat().st_mtime < PROMISED_SECONDS


def assert_last_line(ended, said):
    assert ended.err.splitlines()[-1].startswith(f"hvdrl: {said}"), ended
    assert not re.search("aborted|MPI_ABORT|-{70}|\x1e", ended.err), ended


@pytest.mark.parametrize("via", ["mpi", slow("horovod"), slow("gloo")])
def test_an_exception(launch, folder, via):
    prefix, env = horovodrun(2, via)
    ended = launch(*prefix, script(folder, "raise ValueError('x')"), env=env, tracking=True, settle=30)
    # The job waits for MLflow to load and take the run, so its length is the machine's.
    assert (ended.code != 0, ended.left) == (True, []), ended
    for text in ("rank 1 failed", 'train.py", line 11, in main', "ValueError: x"):
        assert ended.err.count(text) == 1, ended
    (run,) = tracking.runs(folder)
    assert run.info.status == "FAILED"
    assert "Rank 1 failed: ValueError: x" in tracking.artifact(run, "failure.txt").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize("via", ["mpi", slow("gloo")])
def test_an_exit_while_the_other_rank_is_busy(launch, folder, via):
    ended = launch(*hvdrl_run(2, via), script(folder, "sys.exit(5)", meanwhile="time.sleep(600)"))
    assert_ended_in_time(ended, folder)
    assert (ended.code, "rank 1 failed" in ended.err) == (5, True), ended
    assert_last_line(ended, "rank 1 failed: SystemExit: 5")


KILL, LEAVE = "os.kill(os.getpid(), 9)", "os._exit({})"


@pytest.mark.parametrize(
    ("via", "fault", "said"),
    [
        slow("mpi", KILL, "rank 1 was killed (SIGKILL)"),
        slow("horovod", KILL, "rank 1 was killed (SIGKILL)"),
        slow("gloo", KILL, "rank 1 was killed (SIGKILL)"),
        slow("mpi", "os.abort()", "rank 1 died of signal 6"),
        slow("mpi", "raise ValueError('x')", "rank 1 failed: ValueError: x. Fix"),
        slow("gloo", "raise ValueError('x')", "rank 1 failed: ValueError: x. Fix"),
        slow("mpi", LEAVE.format(3), "rank 1 left through os._exit(3) at"),
        ("gloo", LEAVE.format(3), "rank 1 left through os._exit(3) at"),
    ],
)
def test_the_last_line_names_the_rank_and_the_cause(launch, folder, via, fault, said):
    ended = launch(*hvdrl_run(2, via), script(folder, fault))
    assert_ended_in_time(ended, folder)
    assert_last_line(ended, said)
    assert ("rank 0 failed" in ended.err, ended.code == 3) == (False, fault == LEAVE.format(3)), ended


@pytest.mark.parametrize(("via", "seconds"), [slow("mpi", 0.5), ("mpi", 2), slow("gloo", 1), slow("gloo", 3)])
def test_ctrl_c_at_the_start_prints_one_line(folder, via, seconds):
    job = Launch(
        [*hvdrl_run(2, via), "--no-tracking", write_script(folder, "import time; time.sleep(99)")], folder
    )
    while len(job.alive()) < 2:
        time.sleep(0.05)
    time.sleep(seconds)
    job.process.send_signal(signal.SIGINT)
    ended = job.wait(settle=10)
    assert (ended.code, ended.left, "Traceback" in ended.err) == (130, [], False), ended
    assert_last_line(ended, "Ctrl-C ended the job")


@pytest.mark.thorough
def test_one_process_has_a_last_line_too_and_masks_its_traceback(launch, folder):
    script = write_script(folder, "import os\nraise ValueError(os.environ['WANDB_KEY'])")
    ended = launch(*hvdrl_run(1), script, env={"WANDB_KEY": "0123456789"})
    assert (ended.code, ended.err.count("Traceback"), "0123" in ended.err) == (1, 1, False), ended
    assert_last_line(ended, "rank 0 failed: ValueError: ***")


@pytest.mark.thorough
@pytest.mark.parametrize("via", ["mpi", slow("horovod")])
def test_ranks_at_different_optimizers(launch, folder, via):
    ended = launch(*hvdrl_run(2, via), script(folder, "other.step()"))
    assert_ended_in_time(ended, folder)
    first, second = (line for line in ended.err.splitlines() if "wants to step" in line)
    assert ("rank 0" in first, first.endswith("train.py:14")) == (True, True)
    assert ("rank 1" in second, second.endswith("train.py:11")) == (True, True)


@pytest.mark.thorough
def test_timeout_ends_a_wait_and_shows_the_late_rank(launch, folder):
    ended = launch(*hvdrl_run(2), "--timeout", "1", script(folder, "time.sleep(600)"))
    assert_ended_in_time(ended, folder)
    assert "timeout=1. Rank 1 is at:" in ended.err, ended
    assert "time.sleep(600)" in ended.err


@pytest.mark.slow
def test_a_wait_outlasts_gloos_own_limit(launch, folder):
    ended = launch(*hvdrl_run(2, "gloo"), script(folder, "pass", meanwhile="time.sleep(33)"))
    assert ended.code == 0, ended
    assert "rank 1 has waited 30 s to step optimizer 1" in ended.err
    assert "time.sleep(33)" in ended.err


@pytest.mark.parametrize(
    ("via", "number"), [("mpi", signal.SIGINT), slow("gloo", signal.SIGTERM), slow("mpi", signal.SIGKILL)]
)
def test_a_signal_to_the_launcher_ends_every_process(folder, via, number):
    job = Launch([*hvdrl_run(2, via), "--no-tracking", script(folder, "time.sleep(600)")], folder)
    job.wait_for(folder / "fault")
    job.process.send_signal(number)
    ended = job.wait(settle=10)
    assert_ended_in_time(ended, folder)
    assert (ended.code in (128 + number, -number), "Traceback" in ended.err) == (True, False), ended
    if number != signal.SIGKILL:
        assert_last_line(ended, "Ctrl-C ended" if number == signal.SIGINT else "SIGTERM ended")


@pytest.mark.slow
@pytest.mark.parametrize("via", ["mpi", slow("horovod"), slow("nccl"), slow("gloo")])
def test_a_sum_that_never_ends_is_reported_and_timeout_ends_it(launch, folder, via):
    stuck = "hvdrl.comm.world.group()._start_sums = lambda *a: [lambda: time.sleep(600)]"
    ended = launch(*hvdrl_run(2, via), "--warn-after", "1", "--timeout", "3", script(folder, stuck))
    assert_ended_in_time(ended, folder)
    waits = re.findall(r"has waited \d+ s to step optimizer 1 .*\)(.*)\. All ranks have begun it", ended.err)
    assert set(waits) == {"", ", and timeout=3"}, ended
    assert "optimizer.step()" in ended.err
