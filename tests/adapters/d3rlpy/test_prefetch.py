"""Prefetching changes no batch and no random number. Here its memory is not pinned; `tests/gpu` has that."""

import threading

import numpy as np
import pytest
from d3rlpy.dataset import create_infinite_replay_buffer

from hvdrl.adapters.d3rlpy import prefetch
from hvdrl.adapters.d3rlpy.sampler import vectorised
from tests.adapters.d3rlpy.support import QUIET, buffer, create, record, spy_on_batches
from tests.adapters.d3rlpy.test_sampler import PICKERS, episodes, sharded


def images(picker="frame stack"):
    return create_infinite_replay_buffer(episodes("image", 0), transition_picker=PICKERS[picker])


@pytest.mark.parametrize("picker", PICKERS)
@pytest.mark.parametrize("draws_at", [(), (2, 3, 7), range(12)])
def test_the_batches_and_the_stream_are_d3rlpys(picker, draws_at):
    def run(sample):
        np.random.seed(0)
        seen = []
        for step in range(12):
            batch = sample(5)
            seen += [batch.observations, batch.next_observations, batch.rewards]
            seen += [np.random.normal()] if step in draws_at else []
        return [*seen, np.random.random()]

    dataset = images(picker)
    ours = run(prefetch.Prefetcher(vectorised(sharded(dataset)), "cpu:0").sample)
    np.testing.assert_equal(ours, run(dataset.sample_transition_batch))


@pytest.mark.parametrize(("draws", "in_this_thread"), [(False, 1), (True, 6)])
def test_who_gathers(draws, in_this_thread):
    sampler, threads = vectorised(sharded(images())), []
    gather = sampler.batch
    sampler.batch = lambda *arguments: (threads.append(threading.current_thread()), gather(*arguments))[1]
    prefetcher = prefetch.Prefetcher(sampler, "cpu:0")
    for _ in range(6):
        prefetcher.sample(5)
        np.random.random(100 * draws)
    del prefetcher
    for worker in set(threads) - {threading.current_thread()}:
        worker.join(10)
        assert not worker.is_alive()
    assert threads.count(threading.current_thread()) == in_this_thread
    assert len(threads) <= 7


def test_observations_land_in_the_memory_that_is_given():
    sampler, given = vectorised(sharded(images())), []
    indices = np.arange(20)
    batch = sampler.batch(indices, lambda shape: (given.append(np.empty(shape, "f")), given[-1])[1])
    assert np.shares_memory(batch.next_observations, given[0])
    assert np.shares_memory(batch.observations, given[1])
    assert np.array_equal(batch.observations, sampler.batch(indices).observations)


def test_only_large_batches_for_a_gpu():
    sampler = vectorised(sharded(images()))
    assert sampler.observation_bytes == 2 * sampler.sample(1).observations.nbytes
    cases = [(256, "cuda:0"), (8, "cuda:0"), (256, "cpu:0")]
    assert [prefetch.gains(sampler, *case) for case in cases] == [True, False, False]


@pytest.mark.ranks(via=["mpi"])
@pytest.mark.parametrize("hook", ["callback", "epoch_callback", "fitter"])
def test_the_next_batch_has_the_rewards_that_the_script_has_relabelled(hook, monkeypatch):
    monkeypatch.setattr(prefetch, "gains", lambda *arguments: True)
    algo, recorded = create("SAC"), record()
    batches = spy_on_batches(algo)

    def relabel(*arguments):
        for episode in recorded:
            episode.rewards[:] = len(batches)

    relabel()
    if hook == "fitter":
        for _ in algo.fitter(buffer(recorded), 6, 2, **QUIET):
            relabel()
    else:
        algo.fit(buffer(recorded), 6, 2, **{hook: relabel}, **QUIET)
    expected = range(6) if hook == "callback" else [0, 0, 2, 2, 4, 4]
    assert [set(batch.rewards.flat) for batch in batches] == [{reward} for reward in expected]
