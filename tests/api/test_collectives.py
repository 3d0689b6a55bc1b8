import functools
import operator

import numpy as np
import pytest
import torch

import hvdrl
from hvdrl.comm import world
from tests.support.models import mlp, of_rank

pytestmark = pytest.mark.ranks(via=["mpi", "horovod", "gloo"])


def test_identity():
    assert hvdrl.gather((hvdrl.rank(), hvdrl.local_rank(), hvdrl.is_main())) == [(0, 0, True), (1, 1, False)]
    assert hvdrl.size() == 2
    assert torch.zeros(1, device=hvdrl.device()).is_cuda == torch.cuda.is_available()


def test_sum_and_mean_keep_the_form():
    assert hvdrl.sum(of_rank(2**60, 1)) == 2**60 + 1
    assert hvdrl.sum(True) == 2
    assert hvdrl.mean({"a": of_rank(1, 2), "b": [of_rank(0, 1), 4]}) == {"a": 1.5, "b": [0.5, 4]}
    assert hvdrl.mean(np.array(of_rank([1, 2], [3, 5]))).tolist() == [2, 3.5]
    loss = hvdrl.mean(torch.tensor(of_rank(1.0, 2.0), requires_grad=True) * 2)
    assert (loss.item(), loss.dtype, loss.requires_grad) == (3, torch.float32, False)


def test_values_that_do_not_fit():
    with pytest.raises(hvdrl.SyncError, match=r"rank 0 has the shape \(1,\); rank 1 has the shape \(2,\)"):
        hvdrl.mean(np.zeros(of_rank(1, 2)))
    with pytest.raises(TypeError, match="cannot add up 'a'"):
        hvdrl.sum("a")


def test_any_all_and_gather():
    assert [hvdrl.any(of_rank(0, 1)), hvdrl.any(False)] == [True, False]
    assert [hvdrl.all(of_rank(0, 1)), hvdrl.all(np.True_)] == [False, True]
    assert hvdrl.gather(of_rank(None, b"x" * 3_000_000)) == [None, b"x" * 3_000_000]


def test_main_only_runs_once_as_plain_pytorch():
    calls = []

    @hvdrl.main_only
    def probe(value):
        calls.append(value)
        net = mlp(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        net[0].bias.sum().backward()
        optimizer.step()
        return value, net[0].bias.grad.item(), hvdrl.sum(5)

    assert probe(of_rank("a", "b")) == ("a", 1, 5)
    assert calls == of_rank(["a"], [])


def test_main_only_shares_its_exception():
    with pytest.raises(KeyError, match="missing"):
        hvdrl.main_only(lambda: {}["missing"])()
    assert hvdrl.sum(1) == 2


@pytest.mark.ranks(2, 3)
def test_spread_shares_the_work_and_keeps_the_order():
    results = hvdrl.spread(lambda item: (item * item, hvdrl.rank()), range(7))
    assert [square for square, _ in results] == [0, 1, 4, 9, 16, 25, 36]
    assert {rank for _, rank in results} == set(range(hvdrl.size()))
    assert (hvdrl.spread(abs, [-1]), hvdrl.spread(abs, [])) == ([1], [])


@pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo", "nccl"])
def test_numbers_and_tensors_take_one_exchange_and_no_pickle(monkeypatch):
    lockstep, rng = world.group(), np.random.Generator(np.random.PCG64(0))
    kinds = [
        int,
        float,
        bool,
        np.float32,
        np.int64,
        lambda x: np.full((2, 3), x).T,
        lambda x: np.array([x > 0]),
    ]
    for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        kinds.append(lambda x, dtype=dtype: torch.tensor([[x, 0], [1, x]]).to(dtype).T)
    with monkeypatch.context() as patch:
        patch.setattr(lockstep, "gather", None)
        for kind in kinds * 3:
            values = [kind(float(x)) for x in rng.integers(-40, 40, hvdrl.size()) / 4]
            own, before = values[hvdrl.rank()], lockstep._watchdog.requests
            expected = functools.reduce(operator.add, [value * 1 for value in values])
            assert repr((hvdrl.sum(own), hvdrl.mean(own))) == repr((expected, expected / hvdrl.size()))
            assert (hvdrl.any(hvdrl.rank() == 1), hvdrl.all(hvdrl.rank() != 1)) == (True, False)
            assert lockstep._watchdog.requests == before + 4


def test_values_of_different_types_still_add_up():
    assert hvdrl.sum(of_rank(1, 0.5)) == 1.5
    assert hvdrl.sum(of_rank(2**70, 1)) == 2**70 + 1
    assert hvdrl.sum(of_rank(torch.tensor(1.5), 2)) == 3.5
    assert hvdrl.sum(torch.ones(1, dtype=of_rank(torch.float32, torch.float64))).dtype == torch.float64


@pytest.mark.parametrize("pack", [lambda value: value, lambda value: [value]], ids=["alone", "in_a_list"])
@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.ranks(via=["mpi"])
def test_small_types_do_not_overflow(pack, library):
    def result(function, value, dtype):
        found = function(pack(library.full((1,), value, dtype=getattr(library, dtype))))
        found = found[0] if isinstance(found, list) else found
        return found.item(), str(found.dtype).removeprefix("torch.")

    assert result(hvdrl.mean, 60_000, "float16") == (60_000, "float16")
    assert result(hvdrl.sum, 60_000, "float16") == (120_000, "float32")
    assert result(hvdrl.sum, 200, "uint8") == (400, "int64")
    assert result(hvdrl.sum, 100, "uint8") == (200, "uint8")
    assert result(hvdrl.mean, 201, "uint8")[0] == 201
    assert result(hvdrl.sum, 2**31 - 1, "int32") == (2**32 - 2, "int64")
