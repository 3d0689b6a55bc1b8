"""`DataLoader`s are sharded, and their workers stay out of the job."""

import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import hvdrl
from hvdrl.adapter import fingerprint
from hvdrl.data.dealing import deal_rounds, deal_samples, deal_stretches
from tests.support.models import assert_distinct, assert_same_everywhere, mlp, of_rank, samples, weight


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


@pytest.mark.parametrize("seed", range(40))
def test_dealing_keeps_every_sample_and_equal_steps(seed):
    draw = random.Random(seed)
    ranks, size = draw.randint(2, 5), draw.randint(2, 8)
    order = list(range(draw.randint(ranks * size, 99)))
    dealt = deal_samples(order, size, ranks, drop_last=False)
    assert sorted(sample for own in dealt for batch in own for sample in batch) == order
    assert {len(own) for own in dealt} == {-(-len(order) // (ranks * size))}
    assert all(0 < len(batch) <= size for own in dealt for batch in own)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.ranks(via=["mpi", "horovod", "gloo"])
def test_each_pass_is_disjoint_complete_and_shuffled(workers):
    loader = DataLoader(
        range(41),
        batch_size=4,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    passes = [hvdrl.gather(numbers(loader)) for _ in range(2)]
    for ranks in passes:
        assert sorted(sample for own in ranks for batch in own for sample in batch) == list(range(41))
        assert [len(own) for own in ranks] == [len(loader)] * 2 == [6, 6]
    assert passes[0] != passes[1]


@pytest.mark.ranks
def test_evaluation_and_a_pass_before_training_see_everything():
    loader = DataLoader(range(8), batch_size=4)
    whole = [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [batch.tolist() for batch in loader] == whole
    assert numbers(loader) == [list(range(hvdrl.rank(), 8, 2))]
    with torch.no_grad():
        assert [batch.tolist() for batch in loader] == whole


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
def test_split_raises_where_it_cannot_divide():
    with pytest.raises(ValueError, match=r"cannot divide a batch of 5 among 2 ranks.* such as 6"):
        hvdrl.distribute(numbers, batch="split")(DataLoader(range(20), batch_size=5))
    with pytest.raises(hvdrl.UnsupportedError, match="needs an adapter or a DataLoader"):
        hvdrl.distribute(numbers, batch="split")([torch.ones(2)])


class Joiner(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return hvdrl.sum(1)


@pytest.mark.ranks
def test_a_worker_cannot_join_the_job():
    with pytest.raises(hvdrl.UnsupportedError, match="child process is not part of the job"):
        list(DataLoader(Joiner(), num_workers=1, multiprocessing_context="fork"))
    assert hvdrl.sum(1) == 2


@pytest.mark.parametrize("seed", range(20))
def test_stretches_and_rounds_keep_every_batch_in_order(seed):
    draw = random.Random(seed)
    ranks = draw.randint(2, 5)
    batches = list(range(draw.randint(ranks, 30)))
    stretches, rounds = deal_stretches(batches, ranks, drop_last=False), deal_rounds(batches, ranks)
    assert {batch for own in stretches for batch in own} == set(batches)
    assert all(own == list(range(own[0], own[0] - (-len(batches) // ranks))) for own in stretches)
    assert all(sorted(own) == batches for own in rounds)
    assert all(len(set(step)) == ranks for step in zip(*rounds, strict=True))


@pytest.mark.parametrize("recurrent", [True, False])
@pytest.mark.ranks(via=["mpi"])
def test_state_that_is_carried_from_batch_to_batch(recurrent):
    chunks = torch.arange(6).repeat_interleave(2)
    net = torch.nn.GRUCell(1, 1) if recurrent else torch.nn.Bilinear(1, 1, 1)
    optimizer = torch.optim.SGD(net.parameters())
    loader, hidden, seen = DataLoader(chunks, batch_size=2), torch.ones(2, 1), []
    for batch in loader:
        hidden = net(batch[:, None].float(), hidden.detach())
        hidden.sum().backward()
        optimizer.step()
        seen.append(batch.tolist())
    assert (seen, len(loader)) == ([[chunk] * 2 for chunk in of_rank([0, 1, 2], [3, 4, 5])], 3)


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("own", [True, False])
@pytest.mark.ranks(via=["mpi"])
def test_a_schedule_that_is_sized_from_a_loader_ends_with_the_training(early, own):
    loader, w = (
        DataLoader(hvdrl.shard(range(32)) if own else range(16), batch_size=2, shuffle=True),
        weight(1.0),
    )
    print(len(loader), "batches")
    steps = len(loader) if early else None
    optimizer = torch.optim.SGD([w], lr=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, epochs=2, steps_per_epoch=steps or len(loader)
    )
    for _ in range(2):
        for batch in loader:
            assert_distinct(batch)
            (w * batch.sum()).backward()
            optimizer.step()
            schedule.step()
    assert schedule.last_epoch == schedule.total_steps == 2 * len(loader) == (16 if early or own else 8)


class Caching(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.cache.setdefault(index, index)


@pytest.mark.ranks(via=["mpi"])
def test_a_dataset_that_caches_stays_sharded():
    dataset, w = Caching(), weight(1.0)
    optimizer = torch.optim.SGD([w])
    for _ in range(3):
        seen = []
        for batch in DataLoader(dataset, batch_size=2):
            (w * batch.sum()).backward()
            optimizer.step()
            seen += batch.tolist()
        assert seen == list(range(hvdrl.rank(), 8, 2))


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
    assert len(numbers(DataLoader(table, batch_size=2))) == 2


@pytest.mark.ranks(job=False, via=["mpi"])
def test_timesteps_are_refused_for_a_loader():
    with pytest.raises(hvdrl.UnsupportedError, match="needs an adapter's online training loop"):
        hvdrl.distribute(numbers, timesteps="split")(DataLoader(range(8), batch_size=2))
