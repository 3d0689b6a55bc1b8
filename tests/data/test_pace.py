"""The rules of `sooner`, and a script's own loop under it."""

import math
import random

import pytest
import torch

import hvdrl
from hvdrl.data import pace
from hvdrl.data.axis import Axis
from tests.support import tracking
from tests.support.models import warnings_of, weight
from tests.support.processes import hvdrl_run, write_script


def on_ranks(**options):
    return pytest.mark.ranks(2, 3, via=["mpi"], **options)


def test_a_ranks_steps_stand_for_each_of_the_scripts_once():
    draw = random.Random(0)
    for _ in range(300):
        factor = draw.randint(1, 9)
        whole, epochs = draw.randint(factor, 200), draw.randint(1, 3)
        axis = Axis(whole, pace.count(whole, factor))
        passed = [axis.passed(step) for step in range(1, epochs * axis.own + 1)]
        assert [step for each in passed for step in each] == list(range(1, epochs * whole + 1))
        assert all(1 <= len(each) <= factor for each in passed)
        assert [axis.to_own(each[-1]) for each in passed] == list(range(1, len(passed) + 1))


def test_a_target_keeps_as_much_of_its_past_for_each_sample():
    draw = random.Random(0)
    for _ in range(300):
        interval, rate, factor = draw.choice([1, 2, 7, 8000]), draw.uniform(0.001, 0.5), draw.randint(2, 9)
        own, own_rate = pace.target(interval, rate, factor)
        assert math.log(1 - own_rate) / (own * factor) == pytest.approx(math.log(1 - rate) / interval)
    assert pace.target(8000, 1.0, 4) == (2000, 1.0)


@pytest.mark.parametrize(
    ("steps", "least", "ranks", "shared"), [(2048, 64, 8, 8), (128, 4, 8, 4), (128, 128, 2, 1), (5, 0, 4, 1)]
)
def test_a_rollout_is_shared_as_far_as_it_stays_long_enough(steps, least, ranks, shared):
    assert pace.rollout(steps, least, ranks) == shared


def test_one_process_is_unchanged():
    def scaled():
        return hvdrl.scale_count(1e3), hvdrl.scale_rate(3e-4), hvdrl.scale_tau(0.005)

    assert scaled() == hvdrl.distribute(scaled, sooner=True, tracking=False)() == (1000, 3e-4, 0.005)


@pytest.mark.parametrize(("name", "value"), [("count", 2.5), ("count", math.nan), ("rate", -1), ("tau", 1.5)])
def test_a_bad_value_is_refused(name, value):
    with pytest.raises(ValueError, match=f"scale_{name}.*not {value}"):
        getattr(hvdrl, f"scale_{name}")(value)


def test_the_work_is_not_divided_twice(launch, folder):
    ended = launch(*hvdrl_run(2), "--sooner", "--split", write_script(folder, "print('ran')"))
    assert (ended.code, ended.out, "Leave one out" in ended.err) == (2, "", True), ended


def rates_used(rate, steps):
    """With a gradient of 1 on average, each step moves the weight by its rate."""
    x, used = weight(0.0), []
    optimizer = torch.optim.SGD([x], rate)
    for _ in range(steps):
        before, x.grad = x.item(), torch.tensor([1.0 + hvdrl.rank() - (hvdrl.size() - 1) / 2]).double()
        optimizer.step()
        used.append(before - x.item())
    return used


@on_ranks(sooner=True)
def test_an_own_loop():
    ranks = hvdrl.size()
    assert (hvdrl.scale_count(1000), hvdrl.scale_count(-1)) == ({2: 500, 3: 334}[ranks], -1)
    assert hvdrl.scale_tau(0.5) == {2: 0.75, 3: 0.875}[ranks]
    assert hvdrl.main_only(hvdrl.scale_count)(1000) == 1000
    top = hvdrl.scale_rate(0.1)
    used = rates_used(top, pace.RAMP + 2)
    assert used == pytest.approx([0.1 + (top - 0.1) * min(step / pace.RAMP, 1) for step in range(len(used))])
    assert (top, hvdrl.scale_rate(0.1, on_policy=True)) == pytest.approx((0.1 * ranks, 0.1 * ranks**0.5))


@on_ranks(sooner=True, lr_scale=1.5)
def test_lr_scale_replaces_the_rule():
    assert rates_used(hvdrl.scale_rate(0.1), pace.RAMP + 1)[-1] == pytest.approx(0.15)


@on_ranks()
def test_without_the_option_nothing_changes(capfd):
    assert rates_used(hvdrl.scale_rate(0.1), hvdrl.scale_count(4)) == pytest.approx([0.1] * 4)
    assert ("will not end earlier; with --split" in capfd.readouterr().err) == hvdrl.is_main()


@on_ranks(job=False)
def test_a_loop_that_nothing_scales_is_refused():
    with pytest.raises(
        hvdrl.UnsupportedError, match=r"test_pace.py:\d+: sooner cannot scale a loop of your own"
    ):
        hvdrl.distribute(rates_used, sooner=True)(0.1, 1)


@on_ranks(job=False)
def test_fewer_steps_at_the_old_rate_are_warned_of():
    (said,), _ = warnings_of(lambda: rates_used(0.1, hvdrl.scale_count(6)), sooner=True)
    assert "hvdrl.scale_rate" in said


@on_ranks(job=False)
def test_a_value_from_before_the_job_is_refused(monkeypatch):
    monkeypatch.setattr(pace.Pace, "early", [])
    steps = hvdrl.scale_count(6)
    with pytest.raises(
        hvdrl.UnsupportedError, match=r"count 6 at test_pace.py:\d+ was scaled before the job"
    ):
        hvdrl.distribute(lambda: rates_used(hvdrl.scale_rate(0.1), steps), sooner=True)()


@on_ranks(job=False)
def test_a_quorum_that_nothing_honours_is_refused():
    with pytest.raises(hvdrl.UnsupportedError, match="rollout_quorum needs an adapter"):
        hvdrl.distribute(rates_used, rollout_quorum=0.5)(0.1, 1)


@pytest.mark.thorough
def test_the_summary_the_run_and_the_verdict(launch, folder):
    script = """
        import torch, hvdrl
        policy = torch.nn.Linear(30, 1)
        optimizer = torch.optim.SGD(policy.parameters(), hvdrl.scale_rate(1e-9))
        for step in range(hvdrl.scale_count(4000)):
            optimizer.zero_grad()
            policy(torch.randn(30) * 3 + 1).sum().backward()
            optimizer.step()
    """
    ended = launch(*hvdrl_run(2), "--sooner", write_script(folder, script), tracking=True)
    lines = [" ".join(line.split()[2:]) for line in ended.err.splitlines() if line.startswith("hvdrl | ")]
    assert {"sooner count at train.py:4: 4,000 -> 2,000", "sooner rate at train.py:3: 1e-09 -> 2e-09"} <= {
        *lines
    }, ended
    assert lines[-4].startswith("done 2,000 updates in") and lines[-3].startswith(
        "one model the 2 ranks had equal"
    )
    assert "% communicating" in lines[-2] and "gradients of policy leaves room for about" in lines[-1]
    (run,) = tracking.runs(folder)
    scaled = {
        key.rpartition(".")[2]: value for key, value in run.data.params.items() if "scaled.count" in key
    }
    assert scaled == {"before": "4000", "after": "2000"}
    assert run.data.metrics["hvdrl/noise_scale/policy"] == pytest.approx(270 / 31, rel=0.6)


@on_ranks(sooner=True, lr_scale=1)
@pytest.mark.parametrize("transposed", [False, True])
def test_adams_fused_kernel_gives_its_values_and_leaves_no_trace(transposed):
    def train():
        own = hvdrl.rank() - hvdrl.mean(hvdrl.rank())
        x = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
        optimizer = torch.optim.Adam([x], hvdrl.scale_rate(0.1))
        for step in range(5):
            grad = torch.arange(6.0) - step + own
            x.grad = grad.reshape(3, 2).T if transposed else grad.reshape(2, 3)
            optimizer.step()
        return x.flatten().tolist(), optimizer.param_groups[0]["fused"]

    (ours, fused), (plain, _) = train(), hvdrl.main_only(train)()
    assert (ours, fused) == (pytest.approx(plain, abs=1e-5), None)
