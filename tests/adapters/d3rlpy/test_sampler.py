"""The vectorised sampler gives the batches of d3rlpy's own pickers, bit for bit."""

import copy
import dataclasses

import numpy as np
import pytest
from d3rlpy import dataset as data

from hvdrl.adapters.d3rlpy.sampler import vectorised
from hvdrl.adapters.d3rlpy.shard import Shard

PICKERS = {
    "basic": data.BasicTransitionPicker(),
    "multi-step": data.MultiStepTransitionPicker(n_steps=4, gamma=0.9),
    "frame stack": data.FrameStackTransitionPicker(n_frames=3),
}
OBSERVATIONS = {
    "vector": lambda rng, n: rng.normal(size=(n, 3)),
    "image": lambda rng, n: rng.integers(255, size=(n, 1, 40, 40), dtype=np.uint8),
    "tuple": lambda rng, n: [rng.normal(size=(n, 2)).astype("f"), rng.normal(size=(n, 1, 4, 4)).astype("f")],
}


def episodes(kind, seed):
    rng = np.random.default_rng(seed)
    return [
        data.Episode(
            OBSERVATIONS[kind](rng, n), rng.normal(size=(n, 2)), rng.normal(size=(n, 1)).astype("f"), ended
        )
        for n, ended in zip(rng.integers(2, 12, size=9), rng.random(9) < 0.5, strict=True)
    ]


def sharded(dataset):
    own, spans = copy.copy(dataset), Shard.spans_of(dataset.buffer)
    own._buffer = Shard(dataset.buffer, spans, range(len(spans)))
    return own


@pytest.mark.parametrize("picker", PICKERS)
@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("limit", [30, 1000])
def test_the_same_batch_from_the_same_seed(picker, kind, limit):
    dataset = data.create_fifo_replay_buffer(limit, episodes(kind, limit), transition_picker=PICKERS[picker])
    np.random.seed(0)
    theirs = dataset.sample_transition_batch(200)
    np.random.seed(0)
    ours = vectorised(sharded(dataset)).sample(200)
    for field in dataclasses.fields(theirs)[:-1]:
        values = [getattr(batch, field.name) for batch in (ours, theirs)]
        for a, b in zip(*([v] if isinstance(v, np.ndarray) else v for v in values), strict=True):
            np.testing.assert_array_equal(a, b, err_msg=field.name, strict=True)
    for a, b in zip(ours.transitions, theirs.transitions, strict=True):
        np.testing.assert_array_equal(a.rewards_to_go, b.rewards_to_go)


def test_any_other_picker_takes_the_slow_path():
    class Own(data.BasicTransitionPicker): ...

    dataset = data.create_infinite_replay_buffer(episodes("vector", 0), transition_picker=Own())
    assert vectorised(sharded(dataset)) is None
