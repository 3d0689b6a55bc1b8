"""A debugger's prompt on a pseudo-terminal, and every rank's output."""

import io
import os

import pexpect
import pytest

from tests.support.processes import hvdrl_run, slow, write_script

SCRIPT = """
import pdb, torch, hvdrl
model, own = torch.nn.Linear(1, 1), 100 + hvdrl.rank()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(1)).backward()
breakpoint()
optimizer.step()
if hvdrl.rank() == 1:
    pdb.set_trace()
print("total", hvdrl.sum(own))
"""


@pytest.mark.slow
@pytest.mark.parametrize("via", ["mpi", slow("gloo")])
def test_one_prompt_at_a_time_while_the_others_wait(folder, via):
    command, *words = [*hvdrl_run(2, via), "--no-tracking", "--warn-after", "3", "--timeout", "4"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    job = pexpect.spawn(
        command, [*words, write_script(folder, SCRIPT)], 90, cwd=folder, env=env, encoding="utf-8"
    )
    job.logfile_read = shown = io.StringIO()
    try:
        for rank, typed in [
            (0, "p own * 2"),
            (0, "next"),
            (0, "continue"),
            (1, "own += 1000; print(own * 2)"),
        ]:
            job.expect_exact(f"(Pdb, rank {rank}) ")
            job.sendline(typed)
        job.expect_exact("(Pdb, rank 1) ")
        assert job.expect([pexpect.TIMEOUT, "waited"], timeout=6) == 0
        job.sendline("c")
        job.expect(pexpect.EOF)
    finally:
        job.close(force=True)
    lines = shown.getvalue().splitlines()
    assert (job.exitstatus, [line for line in ("200", "2202", "total 1201") if line not in lines]) == (
        0,
        [],
    ), lines


@pytest.mark.slow
def test_without_a_terminal_a_breakpoint_is_passed_and_every_ranks_output_can_be_had(launch, folder):
    source = SCRIPT + "import logging; logging.basicConfig(level='INFO'); logging.info('own %d', own)"
    source += "\nimport time; print('in', end=''); time.sleep(0.2); hvdrl.barrier(); print(' pieces')"
    command = [*hvdrl_run(2), "--show-ranks", "--output-dir", "my logs", write_script(folder, source)]
    ended = launch(*command, env={"PYTHONUNBUFFERED": "1"})
    assert (ended.code, ended.err.count("passes the breakpoint")) == (0, 3), ended
    assert sorted(ended.out.splitlines()) == [
        "[rank 1] in pieces",
        "[rank 1] total 201",
        "in pieces",
        "total 201",
    ]
    for rank in (0, 1):
        lines = (folder / f"my logs/rank{rank}.log").read_text().splitlines()
        assert {"total 201", f"INFO:root:own {100 + rank}"} <= {*lines}
