"""With `batch="split"`, the ranks take the steps of one process, and every count is the script's."""

import random
import re
from functools import partial

import d3rlpy
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common import callbacks, logger
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)
from tianshou.algorithm.algorithm_base import OfflineAlgorithm
from tianshou.data import Collector, PrioritizedVectorReplayBuffer
from tianshou.env import DummyVectorEnv
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvdrl
from hvdrl.adapter import Session
from hvdrl.adapter.conformance import steps
from hvdrl.data import budget, dealing
from tests.adapters import test_sb3
from tests.adapters.d3rlpy import support as d3
from tests.adapters.d3rlpy import test_algorithms as test_d3rlpy
from tests.adapters.tianshou import test_trainers as test_tianshou
from tests.adapters.tianshou.recipes import RECIPES, TASKS, recorded
from tests.support.models import assert_distinct

on_ranks = pytest.mark.ranks(2, 3, via=["mpi"], usual=["mpi2"], job=False)
on_two = pytest.mark.ranks(2, via=["mpi"], job=False)
thorough = pytest.mark.thorough


def seeded(train):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return train()


def alone(train):
    return hvdrl.distribute(hvdrl.main_only(seeded))(train)


def divided(train):
    return hvdrl.distribute(seeded, batch="split")(train)


def findings(train):
    """Where the ranks' steps are not those that one process takes on the same samples."""
    with steps.recorded() as own:
        divided(train)
    ranks = hvdrl.gather(own)
    assert len(own.steps) > 1

    def replay():
        with steps.replayed(ranks) as found:
            train()
        return found

    return alone(replay)


@thorough
@on_two
@pytest.mark.parametrize("name", test_d3rlpy.ALGORITHMS)
def test_d3rlpy_takes_the_steps_of_one_process(name):
    def train():
        dataset = d3.buffer(d3.record(task="CartPole-v1" if test_d3rlpy.is_discrete(name) else "Pendulum-v1"))
        algo = test_d3rlpy.build(name, dataset)
        algo.config.batch_size = 7
        algo.fit(dataset, n_steps=3, n_steps_per_epoch=3, **d3.QUIET)

    assert findings(train) == []


@thorough
@on_two
@pytest.mark.parametrize("name", test_sb3.ALGORITHMS)
def test_stable_baselines3_takes_the_steps_of_one_process(name):
    def train():
        own = {"normalize_advantage": True} if name == "A2C" else {"batch_size": 7} if name != "ARS" else {}
        own |= {"n_epochs": 2, "target_kl": 0.05} if "PPO" in name else {}
        test_sb3.create(name, **own).learn(24 if "DQN" in name else 20)

    if name in (*test_sb3.REFUSED, "RecurrentPPO"):
        with pytest.raises(hvdrl.UnsupportedError, match=name):
            divided(train)
    else:
        assert findings(train) == []


@thorough
@on_two
@pytest.mark.parametrize("name", test_tianshou.ALGORITHMS)
def test_tianshou_takes_the_steps_of_one_process(name):
    def train():
        task, make = RECIPES[name]
        algorithm, envs = make(), DummyVectorEnv([TASKS[task]] * 2)
        is_offline = isinstance(algorithm, OfflineAlgorithm)
        source = recorded(task) if is_offline else test_tianshou.collector(algorithm, envs)
        test_tianshou.run(algorithm, source, batch_size=7, max_epochs=1)

    if name in (*test_tianshou.REFUSED, "GAIL", "DiscreteCRR") or re.search("Wrapper|MultiAgent|MARL", name):
        with pytest.raises(hvdrl.UnsupportedError, match="MultiAgent" if "MARL" in name else name):
            divided(train)
    else:
        assert findings(train) == []


@on_ranks
def test_the_comparison_finds_a_statistic_that_is_each_ranks_own():
    def train(mean):
        net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 5))
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        data = TensorDataset(torch.randn(17, 3) * 3, torch.rand(17, 5) < 0.6)
        for batch in DataLoader(data, batch_size=7, shuffle=True):
            x, mask = Session.current().work.samples(batch)
            out = net(x)
            optimizer.zero_grad()
            centred = (out - mean(out, mask)) / hvdrl.batch_std(out)
            ((centred**3 * mask).sum() / mask.sum()).backward()
            optimizer.step()

    assert findings(partial(train, hvdrl.batch_mean)) == []
    assert "the gradient of step 1 differs" in findings(partial(train, lambda out, mask: out.mean()))[0]


@thorough
@on_two
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_takes_the_steps_of_one_process():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

        def training_step(self, batch, index):
            return (self.net(batch[0]) - batch[0][:, :1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def train():
        loader = DataLoader(TensorDataset(torch.randn(17, 3)), batch_size=7, shuffle=True)
        pl.Trainer(max_epochs=2, barebones=True, accelerator="cpu").fit(Module(), loader)

    assert findings(train) == []


@thorough
@on_two
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", ["ClipPPOLoss", "A2CLoss", "TD3Loss", "DDPGLoss", "DQNLoss", "IQLLoss", "TD3BCLoss"]
)
def test_torchrl_takes_the_steps_of_one_process(name):
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    from tests.adapters.torchrl.recipes import build
    from tests.adapters.torchrl.test_training import descend

    def train():
        loss, make_batch = build(name)
        loss.normalize_advantage = True
        replay = TensorDictReplayBuffer(storage=LazyTensorStorage(99), batch_size=9)
        replay.extend(torch.cat([make_batch().detach() for _ in range(3)]))
        for key in ("advantage", "value_target"):  # A loss would estimate these along the rows.
            replay.storage._storage.set(key, torch.randn(99, 1))
        optimizer = torch.optim.Adam(loss.parameters(), lr=0.01)
        for _ in range(3):
            descend(loss, optimizer, replay.sample())

    assert findings(train) == []


class Counting(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


class Unknown(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def stacked(envs):
    return VecCheckNan(VecNormalize(VecFrameStack(envs, 2)))


@on_ranks
@pytest.mark.parametrize(
    ("name", "count", "wrap", "settings"),
    [
        ("PPO", 5, stacked, {"n_steps": 8, "n_epochs": 2, "learning_rate": lambda left: left * 1e-3}),
        ("PPO", 1, None, {"n_steps": 25, "n_epochs": 2}),
        pytest.param("A2C", 4, Unknown, {"n_steps": 5}, marks=thorough),
        pytest.param("A2C", 4, SubprocVecEnv, {"n_steps": 5}, marks=thorough),
        ("DQN", 5, stacked, {"train_freq": 2, "learning_starts": 10, "target_update_interval": 20}),
        ("DQN", 1, None, {"train_freq": 3, "learning_starts": 10, "target_update_interval": 7}),
        pytest.param(
            "SAC", 2, None, {"train_freq": 5, "gradient_steps": -1, "learning_starts": 70}, marks=thorough
        ),
    ],
)
def test_stable_baselines3_keeps_every_count(name, count, wrap, settings):
    def train():
        workers = (
            {"vec_env_cls": wrap, "vec_env_kwargs": {"start_method": "fork"}} if wrap is SubprocVecEnv else {}
        )
        task = "Pendulum-v1" if name == "SAC" else "CartPole-v1"
        inner = make_vec_env(task, count, 0, wrapper_class=Counting, **workers)
        model, seen = test_sb3.create(name, wrap(inner) if wrap and not workers else inner, **settings), []
        model.set_logger(logger.Logger(None, []))
        saving = callbacks.CheckpointCallback(10, folder := f"{Session.current().work.splits}")
        model.learn(
            100, [saving, callbacks.ConvertCallback(lambda *_: seen.append(model.num_timesteps) or True)]
        )
        model.learn(20, reset_num_timesteps=False)
        steps, buffer = sum(inner.get_attr("steps")), getattr(model, "replay_buffer", None)
        inner.close()
        saved = type(model).load(f"{folder}/rl_model_{10 * count}_steps.zip")
        counts = (
            seen,
            model.num_timesteps,
            model._n_updates,
            getattr(model, "_n_calls", 0),
            model.env.num_envs,
        )
        rates = model.policy.optimizer.param_groups[0]["lr"] if name != "SAC" else 0
        kept = [
            getattr(saved, key, None) for key in ("n_envs", "n_steps", "train_freq", "normalize_advantage")
        ]
        return (
            (counts, rates, kept, getattr(model, "exploration_rate", 0)),
            steps,
            buffer and buffer.buffer_size,
        )

    (expected, whole, room), (found, own, own_room) = alone(train), divided(train)
    assert found == expected
    assert whole <= hvdrl.sum(own) <= whole + 2 * hvdrl.size() * count * settings.get("train_freq", 0)
    assert room is None or own_room == -(-room // hvdrl.size())


class Numbered(gym.Env):
    """Its observation is its number, and how many steps it has taken."""

    observation_space, action_space = gym.spaces.Box(0, 999, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, number):
        self.number, self.steps = number, 0

    def reset(self, seed=None, options=None):
        return np.float32([self.number, self.steps, 0]), {}

    def step(self, action):
        self.steps += 1
        return self.reset()[0], 0.0, False, self.steps % 4 == 0, {}


@on_ranks
def test_an_off_policy_rank_steps_and_keeps_only_its_environments():
    def train():
        envs = DummyVecEnv([partial(Numbered, number) for number in range(5)])
        given = {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1)), "gradient_steps": -1}
        model = test_sb3.create("TD3", envs, learning_starts=0, train_freq=1, **given).learn(35)
        return model, envs.get_attr("steps")

    model, steps = divided(train)
    own, replay = dealing.span(5, hvdrl.rank(), hvdrl.size()), model.replay_buffer
    assert (steps, model._n_updates) == ([7 * (number in own) for number in range(5)], 35)
    before, after = (rows[: replay.size()] for rows in (replay.observations, replay.next_observations))
    assert np.unique(before.reshape(-1, 3), axis=0).tolist() == [
        [n, step, 0] for n in own for step in range(7)
    ]
    assert (replay.size(), (after - before == [0, 1, 0]).all()) == (-(-7 * len(own) // 5), True)
    assert (replay.timeouts[: replay.size()] == (after[..., 1] == 4)).all()


@thorough
@on_two
def test_a_tianshou_rank_steps_and_keeps_only_its_environments():
    def train():
        algorithm, envs = RECIPES["SAC"][1](), DummyVectorEnv([partial(Numbered, n) for n in range(5)])
        source = Collector(algorithm, envs, replay := PrioritizedVectorReplayBuffer(200, 5, alpha=1, beta=1))
        source.collect(n_step=5, reset_before_collect=True)
        test_tianshou.run(
            algorithm, source, collection_step_num_env_steps=10, epoch_num_steps=30, max_epochs=1
        )
        held = replay.obs[replay.sample_indices(0), :2]
        assert set(replay.sample_indices(500)) <= set(replay.sample_indices(0))
        source.collect(n_step=5)
        return held.tolist(), replay.obs[replay.last_index, :2].tolist()

    held, last = divided(train)
    own = dealing.span(5, hvdrl.rank(), hvdrl.size())
    assert sorted(held) == [[n, step] for n in range(5) for step in range(7 if n in own else 1)]
    assert last == [[n, 7 if n in own else 1] for n in range(5)]


@on_ranks
@pytest.mark.parametrize("interval", [1, 4])
def test_d3rlpy_keeps_every_count(interval):
    def train():
        algo, env, seen, epsilons = d3.create("DQN"), Counting(gym.make("CartPole-v1")), [], []
        explorer = d3rlpy.algos.LinearDecayEpsilonGreedy(1.0, 0.1, 60)
        compute = explorer.compute_epsilon
        explorer.compute_epsilon = lambda step: epsilons.append(compute(step)) or epsilons[-1]
        given = {"update_start_step": 25, "update_interval": interval, "n_updates": 2, "explorer": explorer}
        given["callback"] = lambda algo, epoch, step: seen.append((epoch, step))
        algo.fit_online(env, n_steps=60, n_steps_per_epoch=30, **given, **d3.QUIET)
        return (algo.grad_step, seen, round(epsilons[-1], 6)), env.steps

    (expected, _), (found, own) = alone(train), divided(train)
    assert (found, hvdrl.sum(own)) == (expected, 60)


@thorough
@on_two
@pytest.mark.parametrize(
    ("name", "count", "collected"),
    [("PPO", 2, 14), ("PPO", 3, 15), ("PPO", 1, 15), ("DQN", 2, 10), ("DQN", 1, 9), ("SAC", 2, 16)],
)
def test_tianshou_keeps_every_count(name, count, collected):
    def train():
        task, make = RECIPES[name]
        algorithm, envs, seen = make(), DummyVectorEnv([TASKS[task]] * count), []
        tested = test_tianshou.collector(algorithm, DummyVectorEnv([TASKS[task]]))
        given = {
            "test_collector": tested,
            "test_fn": lambda *at: seen.append(at),
            "test_step_num_episodes": 1,
        }
        source = test_tianshou.collector(algorithm, envs)
        _, batches = test_tianshou.run(algorithm, source, collection_step_num_env_steps=collected, **given)
        return (seen, len(batches)), source.collect_step, batches[0].tolist()

    (expected, whole, _), (found, own, batch) = alone(train), divided(train)
    assert (found, hvdrl.sum(own)) == (expected, whole)
    assert_distinct(batch)


@thorough
@on_two
def test_tianshous_random_warm_up_is_divided():
    def warm_up():
        source = test_tianshou.collector(RECIPES["DQN"][1](), DummyVectorEnv([TASKS["discrete"]]))
        source.collect(n_step=30, random=True, reset_before_collect=True)
        return len(source.buffer)

    assert (alone(warm_up), divided(warm_up)) == (30, 15)


@on_ranks
def test_a_loop_of_ones_own_takes_its_share():
    def train():
        x = torch.arange(7.0)[hvdrl.rank() :: hvdrl.size()].requires_grad_()
        found = len(x), hvdrl.batch_mean(x, x > 0).item(), (spread := hvdrl.batch_std(x)).item()
        (gradient,) = torch.autograd.grad(spread, x)
        return hvdrl.share(7), found, (gradient / hvdrl.size()).tolist()

    whole = torch.arange(7.0, requires_grad=True)
    whole.std().backward()
    own, found, gradient = hvdrl.distribute(train, batch="split")()
    assert found == (own, 3.5, pytest.approx(whole.std().item()))
    assert gradient == pytest.approx(whole.grad[hvdrl.rank() :: hvdrl.size()].tolist())
    assert hvdrl.distribute(hvdrl.share)(7) == 7
    with pytest.raises(ValueError, match="gives each rank at least one"):
        hvdrl.distribute(hvdrl.share, batch="split")(1)


@on_ranks
def test_batch_norm_sees_the_whole_batch_of_a_loop_of_ones_own():
    def train():
        net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        optimizer, rows = torch.optim.SGD(net.parameters(), 0.1), torch.arange(14.0).reshape(7, 2).sin()
        own = rows if hvdrl.share(7) == 7 else rows[hvdrl.rank() :: hvdrl.size()]
        for _ in range(3):
            optimizer.zero_grad()
            hvdrl.batch_mean((net(own) - own[:, :1]).square()).backward()
            optimizer.step()
        return net.state_dict()

    torch.testing.assert_close(divided(train), alone(train), rtol=0, atol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_minibatches_use_each_ranks_samples_once_and_evenly(seed):
    draw = random.Random(seed)
    held = [draw.randint(1, 40) for _ in range(draw.randint(2, 6))]
    cuts = sorted(draw.sample(range(1, sum(held)), min(4, sum(held) - 1)))
    sizes = np.diff([0, *cuts, sum(held)])
    found = budget.minibatches(held, sizes)
    assert (found.sum(0).tolist(), found.sum(1).tolist()) == (held, sizes.tolist())
    assert np.abs(found - np.outer(sizes, held) / sum(held)).max() < len(held)
    spans = [dealing.span(sum(held), place, len(held)) for place in range(len(held))]
    assert [row for span in spans for row in span] == list(range(sum(held)))
