"""Stable-Baselines3 under `sooner` and `rollout_quorum`."""

import os
import time

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor

import hvdrl
from hvdrl.adapter import Session
from tests.adapters.test_sb3 import ALGORITHMS, REFUSED, create
from tests.support.models import weight
from tests.support.watching import every_step_compared, rates_at_each_step

sooner = pytest.mark.ranks(2, 3, via=["mpi"], sooner=True)


class Counting(gym.Wrapper):
    steps, seconds = 0, 0.0

    def step(self, action):
        self.steps += 1
        time.sleep(self.seconds)
        return super().step(action)


class Spy(callbacks.BaseCallback):
    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def _on_step(self):
        self.seen.append(self.look(self))
        return True


class Reader(Spy):
    def _on_step(self):
        return "rewards" in self.locals and super()._on_step()


@pytest.mark.ranks(via=["mpi"], sooner=True)
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in REFUSED])
def test_every_algorithm_takes_half_the_steps(name):
    on_policy = "PPO" in name or name == "A2C"
    settings = (
        {"n_steps": 64} | ({} if name == "A2C" else {"n_epochs": 1}) if on_policy else {"train_freq": 4}
    )
    model = create(name, **settings)
    with every_step_compared() as stepped:
        model.learn(128)
    with rates_at_each_step() as used:
        hvdrl.main_only(lambda: create(name, **settings).learn(128) and None)()
    if hvdrl.is_main():  # A2C takes one step for each rollout, which the ranks share.
        whole = len(stepped) * (
            1 if name == "A2C" else 2
        )  # CrossQ's actor steps once in three, rounded down.
        assert sum(map(len, used.values())) == pytest.approx(whole, abs=2 * (name == "CrossQ"))
    assert model.num_timesteps == 128


@sooner
def test_off_policy_settings_follow_and_are_saved_as_configured():
    ranks, env = hvdrl.size(), Counting(gym.make("CartPole-v1"))
    model = create("DQN", env, learning_starts=60, buffer_size=120, train_freq=1, target_update_interval=30)
    spy = Spy(
        lambda spy: (spy.num_timesteps, spy.n_calls, model.target_update_interval, model.exploration_rate)
    )
    reader = Reader(lambda spy: (spy.num_timesteps % 50 == 0, spy.n_calls % 50 == 0))
    evaluation = callbacks.EvalCallback(
        Monitor(gym.make("CartPole-v1")), eval_freq=100, log_path=".", verbose=0
    )
    with rates_at_each_step() as used:
        model.learn(300, [spy, reader, evaluation, callbacks.CheckpointCallback(100, "models")])
    (rates,) = used.values()
    assert (env.steps, len(rates), model.replay_buffer.size()) == (300 // ranks, 240 // ranks, 120 // ranks)
    assert (rates[0], rates[-1]) == pytest.approx((1e-4, 1e-4 * ranks))
    assert [seen[:3] for seen in spy.seen] == [(step, step, 30 // ranks) for step in range(1, 301)]
    assert (spy.seen[30][3], spy.seen[20][3] > 0.3) == (pytest.approx(0.05), True)
    assert (len(reader.seen), reader.seen.count((True, True))) == (300 // ranks, 6)
    assert evaluation.evaluations_timesteps == [100, 200, 300]
    assert sorted(os.listdir("models")) == [f"rl_model_{step}_steps.zip" for step in (100, 200, 300)]
    assert (
        sb3.DQN.load("models/rl_model_100_steps").target_update_interval == model.target_update_interval == 30
    )
    model.learn(30)
    assert model.replay_buffer.buffer_size == 120 // ranks


@sooner
def test_hindsight_replay_wraps_at_its_share():
    env = BitFlippingEnv(4, continuous=True, max_steps=4)
    model = create(
        "SAC", env, "MultiInputPolicy", buffer_size=60, tau=0.5, replay_buffer_class=sb3.HerReplayBuffer
    )
    model.learn(90, spy := Spy(lambda spy: model.tau))
    assert (model.replay_buffer.size(), {*spy.seen}, model.tau) == (
        60 // hvdrl.size(),
        {1 - 0.5 ** hvdrl.size()},
        0.5,
    )


@sooner
def test_ppo_renews_its_policy_as_often_as_one_process():
    ranks, env = hvdrl.size(), Counting(gym.make("CartPole-v1"))
    model = create(
        "PPO", env, n_steps=96, batch_size=4, n_epochs=3, learning_rate=lambda left: 0.001 * (1 + left)
    )
    with rates_at_each_step() as used:
        model.learn(288)
    (rates,) = used.values()
    assert (env.steps, len(rates), model._n_updates, model.n_steps) == (288 // ranks, 216 // ranks, 9, 96)
    assert rates[-1] == pytest.approx(0.001 * ranks**0.5)


@pytest.mark.ranks(2, 3, via=["mpi", "horovod", "gloo"], usual=["mpi2", "gloo2"], rollout_quorum=0.5)
@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "A2C"])
def test_a_late_rank_ends_its_rollout_early(name):
    env = Counting(gym.make("CartPole-v1"))
    model = create(name, env, n_steps=64, **({} if name == "A2C" else {"n_epochs": 1, "batch_size": 16}))
    env.seconds = 0.03 * (hvdrl.rank() == 0)
    with every_step_compared() as stepped:
        model.learn(128, spy := Spy(lambda spy: spy.num_timesteps))
    late, *others = hvdrl.gather(env.steps)
    assert (32 <= late < 100, max(others), len(stepped)) == (True, 128, 2 if name == "A2C" else 8)
    assert spy.seen == list(range(1, 129))


@pytest.mark.ranks(2, 3, via=["mpi"], rollout_quorum=0.5)
def test_a_stop_and_an_evaluation_in_a_rollout_that_may_be_cut():
    model = create("PPO", n_steps=64, n_epochs=1)
    evaluation = callbacks.EvalCallback(
        Monitor(gym.make("Pendulum-v1")), eval_freq=40, n_eval_episodes=1, verbose=0
    )
    stop = callbacks.ConvertCallback(lambda *_: hvdrl.rank() != 1 or model.num_timesteps < 70)
    model.learn(256, [evaluation, stop])
    assert (model.num_timesteps, model._n_updates) == (70, 1)


@pytest.mark.ranks(2, 3, via=["mpi"], rollout_quorum=0.5)
def test_each_rank_counts_by_its_samples():
    rollouts, x, samples = Session.current().rollouts(), weight(0.0), [10, 30, 20][: hvdrl.size()]
    optimizer = torch.optim.SGD([x], 1)
    rollouts.begin()
    assert list(rollouts.weigh(samples[hvdrl.rank()]).values()) == samples
    x.grad = torch.tensor([hvdrl.rank() + 1.0]).double()
    torch.nn.utils.clip_grad_norm_([x], 100)
    optimizer.step()
    assert -x.item() == pytest.approx({2: 70 / 40, 3: 130 / 60}[hvdrl.size()])


@pytest.mark.ranks(via=["mpi"], rollout_quorum="60%")
def test_a_quorum_of_all_ranks_is_refused():
    with pytest.raises(ValueError, match=r"waits for all 2 ranks.*Use 0.5 or less"):
        create("PPO").learn(16)
