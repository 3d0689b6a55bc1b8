"""Every algorithm that d3rlpy exports, offline and online."""

import inspect
import os

import d3rlpy
import gymnasium as gym
import numpy as np
import pytest
from d3rlpy.algos import QLearningAlgoBase, TransformerAlgoBase
from d3rlpy.preprocessing import StandardObservationScaler

import hvdrl
from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, create, record, spy_on_batches
from tests.support.models import assert_distinct, of_rank

pytestmark = [pytest.mark.thorough, pytest.mark.ranks(via=["mpi"])]

ALGORITHMS = {
    name: kind
    for module in (d3rlpy.algos, d3rlpy.ope)
    for name, kind in vars(module).items()
    if inspect.isclass(kind) and issubclass(kind, (QLearningAlgoBase, TransformerAlgoBase))
    if not name.endswith(("Base", "RandomPolicy"))  # A random policy cannot be trained.
}
SMALL = {"context_size": 3, "num_layers": 1, "num_heads": 1, "warmup_steps": 1, "n_action_samples": 2}


def is_discrete(name):
    return ALGORITHMS[name].get_action_type(None) == d3rlpy.ActionSpace.DISCRETE


def build(name, dataset):
    if name.endswith("FQE"):
        policy = create("DQN" if is_discrete(name) else "SAC")
        policy.build_with_dataset(dataset)
        return ALGORITHMS[name](algo=policy, config=d3rlpy.ope.FQEConfig(batch_size=8))
    fields = getattr(d3rlpy.algos, f"{name}Config").__dataclass_fields__
    settings = {key: value for key, value in SMALL.items() if key in fields}
    return create(name, observation_scaler=StandardObservationScaler(), **settings)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_ranks_see_different_data_and_hold_one_model(name):
    dataset = buffer(record(task="CartPole-v1" if is_discrete(name) else "Pendulum-v1"))
    algo = build(name, dataset)
    batches = spy_on_batches(algo)
    algo.fit(dataset, n_steps=4, n_steps_per_epoch=4, callback=compare_ranks, **QUIET)
    assert len(batches) == 4
    assert_distinct(batches[0].observations.tolist())


def test_a_transformer_pools_the_scalers_of_ranks_own_files():
    parts = [record(5, seed=1), record(9, seed=2)]
    dataset = buffer(of_rank(*parts))
    algo = build("DecisionTransformer", dataset)
    algo.fit(dataset, n_steps=2, n_steps_per_epoch=2, **QUIET)
    whole = StandardObservationScaler()
    whole.fit_with_trajectory_slicer(parts[0] + parts[1], dataset.trajectory_slicer)
    assert algo.observation_scaler.std == pytest.approx(whole.std, rel=1e-5)


@pytest.mark.ranks(usual=["mpi2"])
def test_online_updates_start_when_every_buffer_is_ready():
    # A truncated episode's last step is no transition, so rank 1's buffer fills more slowly.
    env = gym.make("Pendulum-v1", max_episode_steps=of_rank(200, 3))
    algo, updates = create("SAC"), []
    batches = spy_on_batches(algo)

    def callback(algo, epoch, step):
        compare_ranks(algo)
        updates.append(algo.grad_step)

    algo.fit_online(env, n_steps=20, n_steps_per_epoch=10, callback=callback, **QUIET)
    assert hvdrl.gather(updates) == [updates] * 2
    assert updates.count(0) == 13
    assert_distinct(batches[0].observations.tolist())


@pytest.mark.ranks(via=["mpi"], batch="split")
def test_from_offline_to_online_with_divided_steps():
    algo, env = create("DQN"), gym.make("CartPole-v1")
    episodes = record(task="CartPole-v1")
    algo.fit(buffer(episodes), n_steps=5, n_steps_per_epoch=5, **QUIET)
    replay = d3rlpy.dataset.create_fifo_replay_buffer(1000, episodes)
    explorer = d3rlpy.algos.ConstantEpsilonGreedy(0.5)
    algo.fit_online(env, replay, explorer, n_steps=40, n_steps_per_epoch=20, callback=compare_ranks, **QUIET)
    assert algo.grad_step == 5 + 40
    assert_distinct(replay.episodes[-1].observations.tolist())


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_recorded_here(monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", os.path.abspath("minari"))

    @hvdrl.main_only
    def store():
        episodes = [
            EpisodeBuffer(
                observations=e.observations,
                actions=e.actions[:-1],
                rewards=list(e.rewards[:-1, 0]),
                terminations=[False] * (e.size() - 1),
                truncations=list(np.arange(e.size() - 1) == e.size() - 2),
            )
            for e in record()
        ]
        minari.create_dataset_from_buffers("pendulum/random-v0", episodes, env=gym.make("Pendulum-v1"))

    store()
    dataset, _ = d3rlpy.datasets.get_minari("pendulum/random-v0")
    algo = create("CQL")
    batches = spy_on_batches(algo)
    algo.fit(dataset, n_steps=4, n_steps_per_epoch=4, callback=compare_ranks, **QUIET)
    first, second = hvdrl.gather({row.tobytes() for batch in batches for row in batch.observations})
    assert first.isdisjoint(second)
