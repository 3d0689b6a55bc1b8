"""Whole launches that are killed, signalled, restarted or resized."""

import signal

import pytest
import torch

from tests.resume import soak
from tests.resume.support import saved_steps
from tests.support import tracking
from tests.support.processes import HVDRL, ROOT, Launch, horovodrun, hvdrl_run, slow, write_script

SAC = """
import os, pathlib, sys, d3rlpy, torch, hvdrl
from tests.adapters.d3rlpy.support import buffer, create, tensors

@hvdrl.distribute(checkpoint_dir=sys.argv[1], checkpoint_every=10)
def main():
    def callback(algo, epoch, step):
        print("step", step, flush=True)
        if step == 35 and hvdrl.is_main() and os.environ.get("KILL"):
            os.kill(os.getpid(), 9)

    d3rlpy.seed(0)
    sac = create("SAC")
    sac.fit(buffer(), n_steps=60, n_steps_per_epoch=4, callback=callback, show_progress=False)
    torch.save(tensors(sac), f"{sys.argv[1]}.pt")

main()
"""
LOOP = """
import os, pathlib, sys, time, torch, hvdrl
w = torch.zeros(1, requires_grad=True)
part = hvdrl.shard(list(range(12)))
optimizer, sizes = torch.optim.SGD([w], lr=1), []
for step in hvdrl.resumable(int(os.environ.get("STEPS", 20)), w=w, optimizer=optimizer, sizes=sizes):
    optimizer.zero_grad()
    (w * sum(part) * hvdrl.size() / 66).sum().backward()
    optimizer.step()
    sizes.append(hvdrl.size())
    hvdrl.log({{"w": w.item()}}, step)
    if step == 7 and hvdrl.rank() == hvdrl.size() - 1 and not (mark := hvdrl.local(pathlib.Path("reached"))).exists():
        mark.touch()
        {once}
    {always}
print(round(w.item(), 3), *sizes)
"""
SAVING = ["--checkpoint-dir", "säved files", "--checkpoint-every", "5"]
PAUSE = "time.sleep(0.2 * os.path.exists('slowly'))"


def loop(folder, once="pass", always="pass"):
    return write_script(folder, LOOP.format(once=once, always=always))


def printed(*stretches):
    """Each step lowers the weight by one, if the ranks' shards make up the whole."""
    sizes = [str(size) for size, steps in stretches for _ in range(steps)]
    return f"{-len(sizes):.1f} {' '.join(sizes)}\n"


@pytest.mark.slow
def test_sac_killed_at_step_35_ends_as_if_it_never_was(launch, folder):
    import torch

    command, env = [*hvdrl_run(2), write_script(folder, SAC)], {"PYTHONPATH": str(ROOT)}
    assert launch(*command, "broken", env=env | {"KILL": "1"}, tracking=True, settle=30).code != 0
    assert [run.info.status for run in tracking.runs(folder)] == ["KILLED"]
    again = launch(*command, "broken", env=env, tracking=True, settle=30)
    steps = [int(line.split()[1]) for line in again.out.splitlines() if line.startswith("step")]
    assert (again.code, steps) == (0, list(range(31, 61))), again
    (run,) = tracking.runs(folder)
    assert run.info.status == "FINISHED"
    assert [step for step, _ in tracking.curve(folder, run, "critic_loss")] == list(range(4, 61, 4))
    assert launch(*command, "whole", env=env).code == 0
    torch.testing.assert_close(
        torch.load(folder / "broken.pt"), torch.load(folder / "whole.pt"), rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("via", "number"), [("mpi", signal.SIGTERM), slow("gloo", signal.SIGUSR1), slow("mpi", signal.SIGINT)]
)
def test_a_signal_to_hvdrl_run_gives_the_ranks_time_to_save(folder, via, number):
    job = Launch([*hvdrl_run(2, via), *SAVING, loop(folder, once="time.sleep(7)", always=PAUSE)], folder)
    (folder / "slowly").touch()
    job.wait_for(folder / "reached")
    job.process.send_signal(number)
    ended = job.wait(settle=30)
    assert (ended.code, ended.left, saved_steps(folder / "säved files")) == (128 + number, [], [5, 8]), ended
    assert (ended.err.count(f"{number.name} ended the job at step 8"), "Traceback" in ended.err) == (1, False)
    assert [run.info.status for run in tracking.runs(folder)] == ["KILLED"]


@pytest.mark.slow
def test_a_restart_goes_on_in_the_same_run(launch, folder):
    script = loop(folder, once="os.kill(os.getpid(), 9)")
    ended = launch(*hvdrl_run(2), *SAVING, "--max-restarts", "1", script, tracking=True, settle=30)
    assert (ended.code, ended.out.endswith(printed((2, 20))), ended.left) == (0, True, []), ended
    assert "at step 5, from" in ended.err
    (run,) = tracking.runs(folder)
    assert run.info.status == "FINISHED"
    assert tracking.curve(folder, run, "w") == [(step, pytest.approx(-1 - step)) for step in range(20)]


@pytest.mark.slow
def test_restarts_do_not_hide_a_bug(launch, folder):
    ended = launch(*hvdrl_run(2), *SAVING, "--max-restarts", "1", loop(folder, always="assert step < 6"))
    assert (ended.code, ended.err.count("assert step < 6")) == (1, 2), ended


@pytest.mark.slow
def test_another_number_of_ranks(launch, folder):
    for ranks, steps in [(2, 3), (3, 6), (1, 9)]:
        ended = launch(*hvdrl_run(ranks), *SAVING, loop(folder), env={"STEPS": str(steps)})
    assert (ended.out, "which 3 rank(s) wrote" in ended.err) == (printed((2, 3), (3, 3), (1, 3)), True), ended


def elastic(folder, hosts, script, ranks=2):
    (folder / "hosts").write_text(hosts)
    (folder / write_script(folder, "#!/bin/sh\ncat hosts\n", "discover")).chmod(0o700)
    flags = ["--min-np", "1", "--max-np", "3", "--host-discovery-script", "discover", "--no-tracking"]
    flags += ["--network-interface", "lo"]
    return Launch([*hvdrl_run(ranks), *flags, *SAVING, script], folder, {"STEPS": "40"})


@pytest.mark.slow
def test_an_elastic_job_shrinks(folder):
    ended = elastic(folder, "localhost:2\n127.0.0.1:1", loop(folder, "os.kill(os.getpid(), 9)"), 3).wait()
    assert (ended.code, ended.left) == (0, []), ended
    assert ended.out in (printed((3, 5), (2, 35)), printed((3, 5), (1, 35)))  # Its whole host is dropped.


@pytest.mark.slow
def test_an_elastic_job_grows(folder):
    (folder / "slowly").touch()
    job = elastic(folder, "localhost:1", loop(folder, always=PAUSE), 1)
    job.wait_for(folder / "reached")
    (folder / "hosts").write_text("localhost:1\n127.0.0.1:1")
    ended = job.wait()
    alone = ended.out.split().count("1")
    assert (ended.code, ended.out, 7 < alone < 40) == (0, printed((1, alone), (2, 40 - alone)), True), ended


@pytest.mark.slow
def test_an_elastic_job_does_not_hide_a_bug(folder):
    ended = elastic(folder, "localhost:1\n127.0.0.1:1", loop(folder, "raise ValueError('x')")).wait()
    assert (ended.code != 0, ended.out, "ValueError: x" in ended.err, ended.left) == (True, "", True, []), (
        ended
    )


@pytest.mark.slow
def test_two_jobs_do_not_share_a_folder(launch, folder):
    command = [*HVDRL, "run", "-np", "1", "--no-tracking", *SAVING]
    first = Launch([*command, loop(folder, once="while os.path.exists('reached'): time.sleep(0.1)")], folder)
    first.wait_for(folder / "reached")
    second = launch(*command, "train.py")
    (folder / "reached").unlink()
    assert (second.code, "Another job is running with its checkpoints" in second.err) == (1, True), second
    assert first.wait().out == printed((1, 20))


@pytest.mark.thorough
def test_a_full_disk_leaves_the_earlier_checkpoints(launch, folder):
    """A limit on the size of files fails a write in the middle, as a full disk does, and needs no root."""
    script = loop(folder, always="step == 11 and __import__('resource').setrlimit(1, (1500, -1))")
    ended = launch("sh", "-c", '"$@" 2>&1 | cat', "sh", *hvdrl_run(2), *SAVING, script)
    assert "cannot take the checkpoint of step 15, on rank 0: File too large" in ended.out, ended
    assert soak.whole_steps(folder / "säved files") == [5, 10]
    assert not list((folder / "säved files").glob(".partial*"))


@pytest.mark.slow
def test_a_short_soak(folder):
    assert soak.run(folder, kills=3, seed=0)["in a write"] >= 1


@pytest.mark.slow
def test_bare_horovodrun_forwards_sigusr1_to_mpirun(folder):
    (folder / "slowly").touch()
    command = [*horovodrun(2)[0], "-m", "hvdrl", "run", "--no-tracking", *SAVING, loop(folder, always=PAUSE)]
    job = Launch(command, folder, {"STEPS": "500"})
    job.wait_for(folder / "reached")
    next(process for process in job.alive() if process.name() == "mpirun").send_signal(signal.SIGUSR1)
    ended = job.wait()
    assert (ended.code, "SIGUSR1 ended the job" in ended.err) == (128 + signal.SIGUSR1, True), ended


@pytest.mark.thorough
def test_sigterm_to_every_process_leaves_the_whole_grace(folder):
    slowly = "time.sleep(5 if step == 7 else 0)"
    job = Launch(
        [*hvdrl_run(2), "--no-tracking", "--grace", "2min", *SAVING, loop(folder, always=slowly)], folder
    )
    job.wait_for(folder / "reached")
    assert "mpirun" in [process.name() for process in job.alive()]
    for process in job.alive():
        process.terminate()
    ended = job.wait()
    assert (ended.code, ended.left, "SIGTERM ended the job at step" in ended.err) == (143, [], True), ended
    assert saved_steps(folder / "säved files")[-1] > 7


UNEDITED = """
import os, pathlib, sys, time, numpy as np, torch
def main():
    actor, log_alpha = torch.nn.Linear(1, 1, bias=False), torch.zeros(1, requires_grad=True)
    torch.nn.init.zeros_(actor.weight)
    optimizer = torch.optim.SGD([actor.weight, log_alpha], np.float64(1), momentum=1e-30)
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
    for step in range(3):
        optimizer.zero_grad()
        (actor(torch.tensor([1.0 + 2 * rank])) + log_alpha).backward()
        optimizer.step()
    if sys.argv[1] == "fail" and rank:
        raise RuntimeError("diverged")
    pathlib.Path("reached").touch()
    time.sleep(100)
main()
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("ranks", "end"), [(1, "signal"), (2, "fail"), slow(2, "signal")])
def test_an_unedited_loop_leaves_its_weights(folder, ranks, end):
    job = Launch(
        [*hvdrl_run(ranks), "--checkpoint-dir", "saved", write_script(folder, UNEDITED), end], folder
    )
    if end == "signal":
        job.wait_for(folder / "reached")
        job.process.terminate()
    ended = job.wait()
    assert (ended.code, ended.err.count("This is not a resume")) == (143 if end == "signal" else 1, 1), ended
    assert "go on." not in ended.err.replace("can go on.", "")
    (path,) = folder.glob("saved/rescued-*-step3.pt")
    saved = torch.load(path)
    assert (saved["modules"]["actor"]["weight"].item(), saved["tensors"]["log_alpha"].item()) == (
        -3 * ranks,
        -3,
    )
    assert saved["optimizers"]["optimizer"]["state"][0]["momentum_buffer"].item() == ranks
    assert [run.info.status for run in tracking.runs(folder)] == ["KILLED" if end == "signal" else "FAILED"]
