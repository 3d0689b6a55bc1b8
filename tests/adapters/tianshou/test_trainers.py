"""Tianshou's three trainers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tianshou import algorithm as ts
from tianshou import trainer
from tianshou.algorithm.algorithm_base import OfflineAlgorithm, OnPolicyAlgorithm
from tianshou.algorithm.optim import LRSchedulerFactoryLinear
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv, VectorEnvNormObs
from tianshou.utils.net.discrete import NoisyLinear
from tianshou.utils.torch_utils import policy_within_training_step

import hvdrl
from tests.adapters.tianshou.recipes import RECIPES, TASKS, recorded
from tests.support.models import assert_distinct, assert_same_everywhere, of_rank
from tests.support.watching import every_step_compared

pytestmark = pytest.mark.thorough

on_ranks = pytest.mark.ranks(via=["mpi"])

ALGORITHMS = [name for name, kind in vars(ts).items() if ts.Algorithm in getattr(kind, "__mro__", ())[1:]]
REFUSED = ("NPG", "TRPO", "PSRL")


def run(algorithm, source, **settings):
    """`source` is a collector, or a buffer for an offline algorithm. Returns the batches' observations."""
    settings = {"max_epochs": 2, "batch_size": 8, "show_progress": False, "verbose": False} | settings
    online = {"training_collector": source, "epoch_num_steps": 32, "collection_step_num_env_steps": 16}
    if isinstance(algorithm, OfflineAlgorithm):
        params = trainer.OfflineTrainerParams(buffer=source, epoch_num_steps=3, **settings)
    elif isinstance(algorithm, OnPolicyAlgorithm):
        params = trainer.OnPolicyTrainerParams(**online | settings)
    else:
        params = trainer.OffPolicyTrainerParams(
            update_step_num_gradient_steps_per_sample=0.1, **online | settings
        )
    seen, preprocess = [], algorithm._preprocess_batch
    algorithm._preprocess_batch = lambda batch, *rest: (seen.append(batch.obs), preprocess(batch, *rest))[1]
    return algorithm.run_training(params), seen


def collector(algorithm, envs):
    return Collector(algorithm, envs, VectorReplayBuffer(1000, len(envs)), exploration_noise=True)


def train(name):
    task, make = RECIPES[name]
    envs = DummyVectorEnv([TASKS[task]] * 2)
    envs.seed(1)
    algorithm = make()
    source = recorded(task) if isinstance(algorithm, OfflineAlgorithm) else collector(algorithm, envs)
    return algorithm, run(algorithm, source)[1]


@on_ranks
@pytest.mark.parametrize("name", ALGORITHMS)
def test_ranks_see_different_data_and_hold_one_model(name):
    if name in REFUSED:
        with pytest.raises(hvdrl.UnsupportedError, match=f"{name} changes its policy without an optimizer"):
            train(name)
        return
    with every_step_compared():
        algorithm, seen = train(name)
    assert_distinct(seen)
    noise = {
        id(p)
        for part in algorithm.modules()
        if isinstance(part, NoisyLinear)
        for p in (part.eps_p, part.eps_q)
    }
    assert_same_everywhere([param for param in algorithm.parameters() if id(param) not in noise])


@on_ranks
def test_an_agent_that_one_ranks_batch_lacks_is_skipped_on_all():
    algorithm = RECIPES["MultiAgentOffPolicyAlgorithm"][1]()
    source = collector(algorithm, DummyVectorEnv([TASKS["game"]]))
    source.collect(n_step=4, reset_before_collect=True)
    draws = iter(of_rank([[0, 1], [0, 1]], [[1, 3], [2, 3]]))  # The learner moves at even steps.
    source.buffer.sample_indices = lambda size: np.array(next(draws))
    with every_step_compared(at_least=1) as steps, policy_within_training_step(algorithm.policy):
        for _ in range(2):
            algorithm.update(source.buffer, 2)
    assert len(steps) == 1


@on_ranks
def test_an_offline_buffer_is_sharded():
    _, seen = train("CQL")
    first, second = hvdrl.gather({row.tobytes() for batch in seen for row in batch})
    assert first.isdisjoint(second)


@pytest.mark.ranks(usual=["mpi2"])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_episodes_of_different_lengths_normalisers_and_a_stop_on_one_rank(name):
    length = of_rank(4, 7)
    envs = VectorEnvNormObs(DummyVectorEnv([lambda: gym.make("CartPole-v1", max_episode_steps=length)] * 2))
    algorithm, tests, rows = RECIPES[name][1](), [], []
    update = envs.obs_rms.update
    envs.obs_rms.update = lambda new: (rows.extend(new), update(new))[1]
    with every_step_compared():
        result, _ = run(
            algorithm,
            collector(algorithm, envs),
            max_epochs=9,
            batch_size=4,
            collection_step_num_env_steps=None,
            collection_step_num_episodes=4,
            test_collector=Collector(algorithm, DummyVectorEnv([TASKS["discrete"]])),
            stop_fn=lambda score: (tests.append(score), hvdrl.rank() == 1 and len(tests) == 3)[1],
        )
    assert (result.update_step, len(tests)) == (4, 3)
    assert hvdrl.gather(tests) == [tests] * 2
    everything = np.concatenate(hvdrl.gather(rows))
    assert envs.obs_rms.count == len(everything)
    assert envs.obs_rms.var == pytest.approx(everything.var(axis=0), rel=1e-4)
    if name == "PPO":
        assert (
            hvdrl.gather((algorithm.ret_rms.count, algorithm.ret_rms.var))
            == [(4 * 44, algorithm.ret_rms.var)] * 2
        )


@on_ranks
def test_workers_seeded_before_training_explore_apart():
    envs = SubprocVectorEnv([TASKS["continuous"]] * 2, context="fork")
    envs.seed(1)
    gatherer = collector(RECIPES["SAC"][1](), envs)
    gatherer.collect(n_step=8, random=True, reset_before_collect=True)
    envs.close()
    batch, _ = gatherer.buffer.sample(0)
    for column in (batch.obs, batch.act):
        assert len(np.unique(np.concatenate(hvdrl.gather(column)), axis=0)) == 16


@pytest.mark.parametrize("name", ["PPO", "SAC", "CQL", "TRPO"])
def test_one_process_is_the_plain_library(name):
    def seeded():
        np.random.seed(0)
        torch.manual_seed(0)
        return list(train(name)[0].parameters()), np.random.rand()

    torch.testing.assert_close(hvdrl.distribute(seeded, tracking=False)(), seeded(), rtol=0, atol=0)


@pytest.mark.ranks(via=["mpi"], sooner=True)
def test_sooner_off_policy():
    algorithm, seen = RECIPES["DQN"][1](), []
    source = Collector(algorithm, DummyVectorEnv([TASKS["discrete"]] * 2), VectorReplayBuffer(48, 2))
    with every_step_compared() as stepped:
        run(
            algorithm,
            source,
            epoch_num_steps=64,
            training_fn=lambda _, step: seen.append((step, algorithm.target_update_freq)),
        )
    assert (len(stepped), len(source.buffer), algorithm.target_update_freq) == (8, 24, 3)
    assert seen == [(0, 2), (32, 2), (64, 2), (96, 2)]


@pytest.mark.ranks(via=["mpi"], sooner=True)
@pytest.mark.parametrize(("rollout", "steps"), [(128, 32), (16, 32)])
def test_sooner_on_policy_ends_its_schedule(rollout, steps):
    algorithm = RECIPES["PPO"][1]()
    optimizer = algorithm.optim._optim
    algorithm.lr_schedulers.append(LRSchedulerFactoryLinear(2, 256, rollout).create_scheduler(optimizer))
    source = collector(algorithm, DummyVectorEnv([TASKS["discrete"]] * 2))
    with every_step_compared() as stepped:
        run(algorithm, source, epoch_num_steps=256, collection_step_num_env_steps=rollout)
    assert (source.collect_step, len(stepped), optimizer.param_groups[0]["lr"]) == (256, steps, 0)
