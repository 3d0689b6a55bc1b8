"""Ranks that branch on their own data either stay one model or raise."""

import re
import time

import pytest
import torch

import hvdrl
from tests.support.models import of_rank, weight

pytestmark = pytest.mark.ranks(via=["mpi", "horovod", "gloo", "nccl"], job=False)


def step(optimizer, w):
    optimizer.zero_grad()
    (w * (1 + 2 * hvdrl.rank())).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(("steps", "result"), [((5, 8), -19), ((8, 5), -13)])
@pytest.mark.filterwarnings("ignore:Rank 1 trained on")
def test_uneven_steps_end_with_the_model_that_went_furthest(steps, result, capfd):
    w = weight(0.0)

    @hvdrl.distribute(check_every=2)
    def train():
        optimizer = torch.optim.SGD([w], lr=1)
        for _ in range(of_rank(*steps)):
            step(optimizer, w)

    train()
    assert w.item() == result
    assert ("3 steps were taken after some rank had finished" in capfd.readouterr().err) == hvdrl.is_main()


@pytest.mark.ranks(3, job=False)
@pytest.mark.filterwarnings("ignore:Rank 1 trained on")
def test_the_ranks_that_go_on_average_among_themselves():
    w, seen = weight(0.0), []

    @hvdrl.distribute
    def train():
        optimizer = torch.optim.SGD([w], lr=1)
        for _ in range(of_rank(1, 3, 2)):
            step(optimizer, w)
            seen.append(w.item())

    train()
    assert seen == [-3, -7, -10][: len(seen)]
    assert w.item() == -10


def test_ranks_at_different_optimizers_both_raise():
    @hvdrl.distribute
    def train():
        actor, critic = weight(0.0), weight(0.0)
        actor_optimizer, critic_optimizer = torch.optim.SGD([actor]), torch.optim.SGD([critic])
        (actor + critic).sum().backward()
        if hvdrl.rank() == 0:
            actor_optimizer.step()
        else:
            critic_optimizer.step()

    with pytest.raises(hvdrl.SyncError, match=r"(?s)same_random\(\).*hvdrl\.mean\(.*hvdrl\.any\(") as raised:
        train()
    places = re.findall(r"rank (\d) wants to step optimizer (\d).* at (.*):(\d+)", str(raised.value))
    line = train.__wrapped__.__code__.co_firstlineno + 6
    assert places == [("0", "1", __file__, str(line)), ("1", "2", __file__, str(line + 2))]


def test_a_collective_that_a_finished_rank_never_made():
    with pytest.raises(
        hvdrl.SyncError, match=r"rank 0 wants to call hvdrl.mean\(\).*\n  rank 1 has finished"
    ):
        hvdrl.distribute(lambda: hvdrl.is_main() and hvdrl.mean(1))()


def test_an_agreed_stop():
    @hvdrl.distribute
    def train():
        w = weight(0.0)
        optimizer = torch.optim.SGD([w], lr=1)
        for epoch in range(10):
            if hvdrl.any(epoch >= of_rank(7, 3)):
                break
            step(optimizer, w)
        return w.item()

    assert train() == -6


def test_an_exception_reaches_the_other_rank_and_the_next_job_works():
    @hvdrl.distribute
    def train(fail):
        w = weight(0.0)
        optimizer = torch.optim.SGD([w], lr=1)
        for number in range(5):
            if fail and (number, hvdrl.rank()) == (3, 1):
                raise ValueError("x")
            step(optimizer, w)
        return w.item()

    with pytest.raises(
        of_rank(hvdrl.RankFailedError, ValueError), match=of_rank("Rank 1 .* ValueError: x", "x")
    ):
        train(True)
    assert train(False) == -10


def test_a_late_rank_is_reported_with_its_stack(capfd):
    def long_evaluation():
        time.sleep(2)

    @hvdrl.distribute(warn_after=0.3)
    def train():
        w = weight(0.0)
        optimizer = torch.optim.SGD([w], lr=1)
        if hvdrl.is_main():
            long_evaluation()
        step(optimizer, w)
        return w.item()

    assert train() == -2
    report = hvdrl.gather(capfd.readouterr().err)[1]
    assert re.search(r"rank 1 has waited \d+ s to step optimizer 1.* Rank 0 is at:", report)
    assert "in long_evaluation" in report


def test_a_waiting_rank_sleeps_between_polls(monkeypatch):
    naps, sleep = [], time.sleep
    hvdrl.barrier()
    if hvdrl.is_main():
        sleep(1)
    monkeypatch.setattr(time, "sleep", lambda seconds: naps.append(seconds) or sleep(seconds))
    hvdrl.barrier()
    assert hvdrl.is_main() or naps.count(0.01) > 5
