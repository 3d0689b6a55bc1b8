"""Shards are disjoint, complete and balanced."""

import random

import numpy as np
import pytest
import torch

import hvdrl
from hvdrl.data.shards import partition


@pytest.mark.parametrize("seed", range(30))
def test_partition_of_random_weights(seed):
    draw = random.Random(seed)
    parts = draw.randint(1, 9)
    weights = [draw.choice([0, 1, draw.randint(1, 1000)]) for _ in range(draw.randint(parts, 200))]
    chosen = partition(weights, parts)
    totals = [sum(weights[index] for index in part) for part in chosen]
    assert sorted(index for part in chosen for index in part) == list(range(len(weights)))
    assert all(chosen)
    assert max(totals) - min(totals) <= max(weights)


def test_one_process_gets_everything():
    assert hvdrl.shard(iter("abc")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("weight", "text"), [([1], "2 items and 1 weights"), ([1, -1], "Item 1 has the weight")]
)
def test_bad_weights(weight, text):
    with pytest.raises(ValueError, match=text):
        hvdrl.shard("ab", weight)


@pytest.mark.ranks(3)
def test_101_episodes_of_uneven_length():
    episodes = [[number] * (1 + number * 37 % 90) for number in range(101)]
    shards = hvdrl.gather(hvdrl.shard(episodes, weight=len))
    assert sorted(episode[0] for shard in shards for episode in shard) == list(range(101))
    counts = [sum(map(len, shard)) for shard in shards]
    assert max(counts) - min(counts) <= max(map(len, episodes))


@pytest.mark.ranks(3)
def test_2_episodes_on_3_ranks():
    with pytest.raises(ValueError, match=r"2 items are too few .* 3 ranks .* Start at most 2 ranks"):
        hvdrl.shard([[1], [2]], weight=len)


@pytest.mark.ranks
def test_arrays_tensors_and_datasets_keep_their_kind():
    own = list(range(hvdrl.rank(), 6, 2))
    assert hvdrl.shard(np.arange(6)).tolist() == own
    assert hvdrl.shard(torch.arange(6)).tolist() == own
    assert [int(x) for (x,) in hvdrl.shard(torch.utils.data.TensorDataset(torch.arange(6)))] == own


@pytest.mark.ranks
def test_ranks_that_pass_different_items():
    with pytest.raises(hvdrl.SyncError, match="passed different items"):
        hvdrl.shard(["a", "b", "c"][:: 1 if hvdrl.is_main() else -1])
