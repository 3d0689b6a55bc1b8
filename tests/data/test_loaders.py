"""A pass keeps its batches, of which the ranks have different ones at each step. Workers stay out of the job."""

import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import hvdrl
from hvdrl.adapter import fingerprint
from hvdrl.data import dealing
from tests.support.models import assert_same_everywhere, mlp, of_rank, samples, weight


def numbers(loader):
    """One training pass. Returns the batches."""
    w = weight(1.0)
    optimizer = torch.optim.SGD([w], lr=0.01)
    seen = []
    for batch in loader:
        (w * batch.sum()).backward()
        optimizer.step()
        seen.append(batch.tolist())
    assert_same_everywhere([w])
    return seen


@pytest.mark.ranks
def test_a_ranks_own_rollouts_are_not_divided_again():
    own = [10 * hvdrl.rank() + n for n in range(4)]
    assert numbers(DataLoader(own, batch_size=2)) == [own[:2], own[2:]]


@pytest.mark.ranks(batch="split")
def test_split_takes_the_steps_of_one_process():
    data = TensorDataset(samples(0, 3, rank=0, count=48))

    def train():
        torch.manual_seed(0)
        net = mlp(3, 4, 1)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        for (x,) in DataLoader(data, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1)):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
        return len(x), net.state_dict()

    (own, ours), (whole, theirs) = train(), hvdrl.main_only(train)()
    assert (own, whole) == (4, 8)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.ranks(job=False)
def test_split_divides_any_loader_and_raises_without_one():
    own = hvdrl.distribute(numbers, batch="split")(DataLoader(range(10), batch_size=5))
    assert hvdrl.gather([len(batch) for batch in own]) == [[3, 3], [2, 2]]
    with pytest.raises(hvdrl.UnsupportedError, match="needs an adapter or a DataLoader"):
        hvdrl.distribute(numbers, batch="split")([torch.ones(2)])


class Joiner(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return hvdrl.sum(1)


@pytest.mark.thorough
@pytest.mark.ranks
def test_a_worker_cannot_join_the_job():
    with pytest.raises(hvdrl.UnsupportedError, match="child process is not part of the job"):
        list(DataLoader(Joiner(), num_workers=1, multiprocessing_context="fork"))
    assert hvdrl.sum(1) == 2


class Caching(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.cache.setdefault(index, index)


@pytest.mark.thorough
@pytest.mark.ranks(via=["mpi"])
def test_a_dataset_that_caches_stays_shared():
    dataset, w = Caching(), weight(1.0)
    optimizer = torch.optim.SGD([w])
    for _ in range(3):
        seen = []
        for batch in DataLoader(dataset, batch_size=2):
            (w * batch.sum()).backward()
            optimizer.step()
            seen += batch.tolist()
        assert seen == of_rank([*range(8)], [4, 5, 6, 7, 0, 1, 2, 3])


class Table(Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return index + 100 * hvdrl.rank()


TABLES = {
    "frame": lambda values: pd.DataFrame({"x": values, "name": "a"}),
    "frame_of_arrays": lambda values: pd.DataFrame({"x": [np.full(2, value) for value in values]}),
    "series": pd.Series,
    "arrow": lambda values: pa.table({"x": values}),
    "arrow_of_lists": lambda values: pa.chunked_array([[[value] for value in values]]),
    "bytearray": bytearray,
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_of_one_shape_are_told_apart(kind):
    first, same, other = (
        fingerprint(Table(TABLES[kind](values))) for values in ([1, 2, 3], [1, 2, 3], [1, 2, 4])
    )
    assert first == same != other


@pytest.mark.ranks(via=["mpi"])
def test_a_ranks_own_table_is_not_divided():
    table = Table(pd.DataFrame({"x": np.arange(4) + 4 * hvdrl.rank()}))
    assert [batch[0] % 100 for batch in numbers(DataLoader(table, batch_size=2))] == [0, 2]


@pytest.mark.parametrize("seed", range(60))
def test_every_way_of_dealing(seed):
    draw = random.Random(seed)
    ranks, size = draw.randint(2, 5), draw.randint(2, 8)
    order = list(range(draw.randint(ranks * size, 99)))
    shares = [dealing.shares(order, size, False, place, ranks) for place in range(ranks)]
    assert [row for step in zip(*shares, strict=True) for batch in step for row in batch] == order
    assert all(0 < len(batch) <= size for own in shares for batch in own)
    assert [row for place in range(ranks) for row in dealing.part(order, place, ranks)] == order
    rotated = [dealing.rotated(order, place, ranks) for place in range(ranks)]
    streamed = [list(dealing.interleaved(order.__iter__, place, ranks, False)) for place in range(ranks)]
    for passes in (rotated, streamed):
        assert all(sorted(own) == order for own in passes)
        assert all(len(set(step)) == ranks for step in zip(*passes, strict=True))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo"])
def test_each_pass_keeps_its_batches_and_is_disjoint_at_each_step(workers):
    context = "fork" if workers else None
    loader = DataLoader(range(41), 4, shuffle=True, num_workers=workers, multiprocessing_context=context)
    assert len(loader) == 11
    passes = [hvdrl.gather(numbers(loader)) for _ in range(2)]
    for ranks in passes:
        assert sorted(row for batch in ranks[0] for row in batch) == list(range(41))
        assert all(sorted(own) == sorted(ranks[0]) and len(own) == len(loader) for own in ranks)
        assert all(len({*map(tuple, step)}) == len(ranks) for step in zip(*ranks, strict=True))
    assert passes[0] != passes[1]


@pytest.mark.parametrize("how", ["no_grad", "eval"])
@pytest.mark.ranks(via=["mpi"])
def test_an_evaluation_is_in_order_and_waits_for_nobody(how):
    net, loader = mlp(1, 1), DataLoader(range(4), 2)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(2):
        optimizer.step()
        with torch.set_grad_enabled(how != "no_grad"):
            net.train(how != "eval")
            assert [batch.tolist() for _ in range(of_rank(1, 2)) for batch in loader][-2:] == [[0, 1], [2, 3]]


@pytest.mark.ranks(via=["mpi"])
def test_a_pass_that_turns_out_to_train_is_shared_from_its_first_step():
    net, seen = mlp(1, 1).eval(), []
    optimizer = torch.optim.SGD(net.parameters())
    for batch in DataLoader(range(5)):
        optimizer.step()
        seen += batch.tolist()
    assert seen == of_rank([0, 1, 2, 3, 4], [0, 3, 4, 1, 2])


@pytest.mark.ranks(via=["mpi"], batch="split")
def test_split_cuts_each_batch_in_unbroken_parts():
    loader = DataLoader(range(8), batch_sampler=[[0, 1, 2, 3], [4, 5, 6, 7]])
    assert (numbers(loader), len(loader)) == (of_rank([[0, 1], [4, 5]], [[2, 3], [6, 7]]), 2)


@pytest.mark.ranks(via=["mpi"], sooner=True)
def test_sooner_gives_each_rank_a_stretch():
    hvdrl.scale_rate(0.1)
    loader = DataLoader(range(6))
    assert (len(loader), numbers(loader)) == (3, of_rank([[0], [1], [2]], [[3], [4], [5]]))
    with torch.no_grad():
        assert len(list(loader)) == 6
    assert len(loader) == 6


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.ranks(via=["mpi"])
def test_a_stream_is_shared_only_if_all_ranks_have_it():
    assert numbers(DataLoader(Stream(range(5)))) == [[n] for n in of_rank([0, 2, 4, 1, 3], [1, 3, 0, 2, 4])]
    own = of_rank([1, 2, 3], [4, 5, 6])
    assert numbers(DataLoader(Stream(own))) == [[n] for n in own]
