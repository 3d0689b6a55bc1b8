"""`hvdrl bench --script`, and the sums behind `hvdrl bench sooner`. No test here judges a speed."""

import json
import math
import sys

import numpy as np
import pytest

from hvdrl.benchmarks import sooner
from hvdrl.benchmarks.script import rate_of
from tests.support.processes import write_script

BENCH = [sys.executable, "-m", "hvdrl", "bench"]


def test_the_rate_of_updates_that_come_in_bursts_is_that_of_whole_cycles():
    bursts = [2 * cycle + 0.01 * step for cycle in range(4) for step in range(50)]
    assert (rate_of(bursts[:-45]), rate_of([0, *np.arange(5, 9, 0.1)])) == pytest.approx((25, 10))


def test_the_cost_of_a_target_lies_between_two_points():
    points = [(100, 1.0, -50), (200, 3.0, 50), (300, 5.0, 0)]
    assert [sooner.to_target(points, target) for target in (-60, 25, 51)] == [
        (100, 1),
        (175, 2.5),
        (math.inf,) * 2,
    ]


def test_results_outlast_an_interruption(folder):
    trial = sooner.Trial("SAC", 0, 2, 2)
    (path := folder / "results").write_text((whole := json.dumps(trial._asdict()) + "\n") + '{"task": "PP')
    assert (list(sooner.read(path)), path.read_text()) == ([trial], whole)


@pytest.mark.slow
def test_a_script_is_timed_and_changes_no_file(launch, folder):
    script = """
        import os, sys, torch, hvdrl

        @hvdrl.distribute(checkpoint_dir="saved")
        def main():
            assert sys.argv[1:] == ["--name", "a b"] and open("data.txt").read() == "input"
            os.remove("data.txt")
            policy = torch.nn.Linear(30, 1)
            optimizer = torch.optim.SGD(policy.parameters(), 1e-9)
            if hvdrl.is_main():
                torch.save(policy, "model.pt")
            while True:
                optimizer.zero_grad()
                policy(torch.randn(30) + 1).sum().backward()
                optimizer.step()

        main()
    """
    files = {"data.txt": "input", "model.pt": "trained for a week"}
    for name, text in files.items():
        (folder / name).write_text(text)
    path = write_script(folder, script)
    ended = launch(
        *BENCH, "--script", path, "--rounds", "1", "--seconds", "2", "--", "--name", "a b", tracking=True
    )
    rows = [line.split("|")[1].strip() for line in ended.out.splitlines() if line.startswith("|")]
    assert (ended.code, ended.left, rows[2:], "room for about 1 rank" in ended.out) == (
        0,
        [],
        ["1", "2"],
        True,
    ), ended
    assert {found.name: found.read_text() for found in folder.iterdir() if found.name != "train.py"} == files
