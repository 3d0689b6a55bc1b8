"""A loop of one's own saves, stops and resumes exactly."""

import json
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import hvdrl
from tests.resume.support import moved, preempted, saved_steps, signal_last_rank, train
from tests.support.models import assert_distinct, warns_on_main

on_ranks = pytest.mark.ranks(2, via=["mpi"], job=False)


def stop_after(last, number=signal.SIGUSR1):
    return lambda step: step == last and signal_last_rank(number)


def first_launch(**options):
    preempted(train, 12, stop_after(7), checkpoint_dir="first", checkpoint_every=4, **options)
    return Path(moved())


@pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo"], usual=["mpi2", "gloo2"], job=False)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_saves_all_and_the_rest_is_exact(number):
    _, expected = hvdrl.distribute(train)()
    assert_distinct(expected["seen"])
    before = signal.getsignal(number)
    stop = preempted(train, 12, stop_after(4, number), checkpoint_dir="first", checkpoint_every=5)
    assert (stop.code, signal.getsignal(number)) == (128 + number, before)
    assert f"{number.name} ended the job at step 5" in str(stop)
    assert hvdrl.distribute(train, checkpoint_dir=moved())() == (list(range(5, 12)), expected)


@on_ranks
def test_the_newest_are_kept_and_a_finished_loop_is_passed_through():
    _, expected = hvdrl.distribute(train, checkpoint_dir="first", checkpoint_every=5, keep_last=2)()
    assert saved_steps("first") == [10, 12]
    assert hvdrl.distribute(train, checkpoint_dir=moved())() == ([], expected)


@on_ranks
def test_ranks_agree_on_a_time():
    options = {"checkpoint_dir": "first", "checkpoint_every": "0.01s", "keep_last": 9}
    hvdrl.distribute(train, **options)(3, lambda step: time.sleep(0.05 * hvdrl.rank()))
    assert saved_steps("first")[-2:] == [2, 3]


@on_ranks
@pytest.mark.parametrize("name", ["shared.json", "rank1.state", "manifest.json"])
def test_a_truncated_checkpoint_is_skipped(name):
    _, expected = hvdrl.distribute(train)()
    folder = first_launch()
    if hvdrl.is_main():
        path = folder / "loop1-step000000008" / name
        path.write_bytes(path.read_bytes()[:100])
    with warns_on_main("step000000008 is damaged"):
        assert hvdrl.distribute(train, checkpoint_dir=folder)() == (list(range(4, 12)), expected)
    assert len(list(folder.glob(f"damaged-*/{name}"))) == 1


@on_ranks
def test_another_model_is_refused_by_name():
    folder = first_launch()
    with pytest.raises(
        hvdrl.CheckpointError, match=r"another model:\n.*0.weight: \(4, 2\) there, \(5, 2\) here"
    ):
        hvdrl.distribute(train, checkpoint_dir=folder)(width=5)
    assert saved_steps(folder) == [4, 8]


@on_ranks
def test_a_newer_format_is_refused_and_kept():
    folder = first_launch()
    if hvdrl.is_main():
        (folder / "loop1-step000000008/manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(hvdrl.CheckpointError, match=r"has format 99.* Upgrade hvdrl"):
        hvdrl.distribute(train, checkpoint_dir=folder)()
    assert saved_steps(folder) == [4, 8]


def test_another_command_resumes_only_when_asked(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HVDRL_TRACKING", "no")
    monkeypatch.setattr("sys.argv", ["train.py", "--seed", "1"])
    first_launch()
    monkeypatch.setattr("sys.argv", ["train.py", "--seed", "2"])
    with pytest.raises(hvdrl.CheckpointError, match=r"of another job, `train.py --seed 1`"):
        hvdrl.distribute(train, checkpoint_dir="second")()
    assert hvdrl.distribute(train, checkpoint_dir=moved("second", "third"), resume="any")()[0] == [
        8,
        9,
        10,
        11,
    ]


@on_ranks
def test_options_raise_where_nothing_can_resume():
    def plain():
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()

    warned = pytest.warns(hvdrl.HvdrlWarning, match="checkpoint_dir is set, but this training could not be")
    with warned if hvdrl.is_main() else nullcontext():
        hvdrl.distribute(plain, checkpoint_dir="first")()
    with pytest.raises(hvdrl.UnsupportedError, match="checkpoint_every needs checkpoint_dir"):
        hvdrl.distribute(train, checkpoint_every=2)()


@on_ranks
def test_other_settings_are_another_job_wherever_they_come_from():
    def fit(read):
        steps, lr, betas = read()
        w = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.Adam([w], lr, betas)
        for _ in hvdrl.resumable(steps):
            w.grad = torch.ones(1) + hvdrl.rank()
            optimizer.step()
        return round(w.item(), 3)

    assert hvdrl.distribute(fit, checkpoint_dir="0")(lambda: (2, 0.1, (0.9, 0.99))) == -0.2
    with pytest.raises(
        hvdrl.CheckpointError, match=r"other settings:\n  optimizer.lr: 0.1 there, 0.01 here\n"
    ):
        hvdrl.distribute(fit, checkpoint_dir=moved("0", "1"))(lambda: (2, 0.01, (0.9, 0.99)))
    with pytest.raises(hvdrl.CheckpointError, match=r"optimizer.betas.1: 0.99 there, 0.5 here"):
        hvdrl.distribute(fit, checkpoint_dir=moved("1", "2"))(lambda: (2, 0.1, (0.9, 0.5)))
    assert hvdrl.distribute(fit, checkpoint_dir=moved("2", "3"))(lambda: (3, 0.1, (0.9, 0.99))) == -0.3
    assert (
        hvdrl.distribute(fit, checkpoint_dir=moved("3", "4"), resume="any")(lambda: (4, 0.01, (0.9, 0.99)))
        == -0.31
    )


@pytest.mark.ranks(via=["mpi"], job=False)
def test_what_follows_a_loop_that_is_passed_through_draws_as_it_did():
    def fit():
        torch.manual_seed(0)
        w = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([w])
        for _ in hvdrl.resumable(2, w=w, optimizer=optimizer):
            (w * torch.rand(1)).backward()
            optimizer.step()
        return torch.rand(1).item()

    first = hvdrl.distribute(fit, checkpoint_dir="first")()
    assert hvdrl.gather(hvdrl.distribute(fit, checkpoint_dir=moved())()) == [first] * 2
