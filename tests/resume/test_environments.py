"""An online training that is interrupted in the middle of an episode ends with the weights of an unbroken one."""

import random
from functools import partial

import ale_py
import d3rlpy
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tianshou.env import DummyVectorEnv, SubprocVectorEnv, VectorEnvNormObs

import hvdrl
from tests.adapters.d3rlpy.support import QUIET, create, tensors
from tests.adapters.tianshou.recipes import RECIPES, TASKS
from tests.adapters.tianshou.test_trainers import collector, run
from tests.resume.support import interrupted, moved, preempted, signal_last_rank
from tests.support.models import assert_distinct, bits
from tests.support.processes import slow

gym.register_envs(ale_py)
pytestmark = pytest.mark.ranks(2, via=["mpi"], job=False)
thorough = partial(pytest.param, marks=pytest.mark.thorough)


def make(task):
    given = {"repeat_action_probability": 0} if "ALE" in task else {}
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(task, max_episode_steps=13, **given))
    return env if "ALE" in task else gym.wrappers.NormalizeObservation(env)


def single_file(stop_at, task, vector):
    """In the manner of CleanRL."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    envs, tested = vector([partial(make, task)] * 2), make(task)
    space = gym.spaces.Box(-np.inf, np.inf, (3,))
    net, rb = torch.nn.Linear(3, 1), ReplayBuffer(30, space, envs.single_action_space, "cpu", 2)
    optimizer, scores = torch.optim.Adam(net.parameters(), 0.1), []
    envs.action_space.seed(0), tested.action_space.seed(0), tested.reset(seed=1)
    obs, _ = envs.reset(seed=0)

    def features(obs):
        return np.stack([part.reshape(2, -1).mean(1) for part in np.array_split(obs.reshape(2, -1), 3, 1)], 1)

    try:
        for step in hvdrl.resumable(40):
            actions = envs.action_space.sample()
            after, rewards, ended, _, _ = envs.step(actions)
            rb.add(features(obs), features(after), actions, rewards, ended, [{}, {}])
            obs = after
            batch = rb.sample(4)
            optimizer.zero_grad()
            (net(batch.observations) - batch.rewards).square().mean().backward()
            optimizer.step()
            if step % 9 == 0:
                scores += [
                    float(tested.reset()[0].sum()),
                    float(tested.step(tested.action_space.sample())[0].sum()),
                ]
            if step == stop_at:
                signal_last_rank()
    finally:
        envs.close()
    return bits(net.weight), scores, rb.observations.tolist()


@pytest.mark.parametrize(
    ("task", "vector"),
    [
        ("CartPole-v1", gym.vector.SyncVectorEnv),
        ("Pendulum-v1", gym.vector.AsyncVectorEnv),
        ("Ant-v5", gym.vector.SyncVectorEnv),
        slow("Hopper-v5", gym.vector.AsyncVectorEnv),
        thorough("ALE/Breakout-v5", gym.vector.SyncVectorEnv),
    ],
)
def test_a_loop_of_ones_own(task, vector):
    whole, resumed = interrupted(single_file, 16, task, vector)
    assert resumed == whole
    assert_distinct(whole[2])


@pytest.mark.thorough
@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, slow(gym.vector.AsyncVectorEnv)])
def test_a_simulator_that_cannot_be_saved_starts_anew_and_says_so(vector, capfd):
    whole, resumed = interrupted(single_file, 16, "LunarLander-v3", vector)
    assert (len(resumed[1]), resumed[1][:4]) == (10, whole[1][:4])
    assert resumed[0] != whole[0]
    assert ("episodes start anew, since" in capfd.readouterr().err) == hvdrl.is_main()


class Stop(BaseCallback):
    def __init__(self, stop_at):
        super().__init__()
        self.stop_at = stop_at

    def _on_training_start(self):
        self.rewards = []

    def _on_step(self):
        self.rewards.append(float(self.locals["rewards"].sum()))
        if self.n_calls == self.stop_at:
            signal_last_rank()
        return True


def stable_baselines3(stop_at, name, task, wrap):
    workers = (
        {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        if wrap == "workers"
        else {}
    )
    envs = [make_vec_env(task, count, 0, env_kwargs={"max_episode_steps": 13}, **workers) for count in (2, 1)]
    if wrap == "normalised":
        envs = [VecNormalize(VecFrameStack(env, 2), training=env is envs[0]) for env in envs]
    own = {"n_steps": 8, "n_epochs": 1} if "PPO" in name else {"learning_starts": 16, "buffer_size": 70}
    own |= {"use_sde": True} if name == "PPO" and "CartPole" not in task else {}
    own |= {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))} if name == "TD3" else {}
    kind, policy = (
        (sb3_contrib.RecurrentPPO, "MlpLstmPolicy") if "Recurrent" in name else (vars(sb3)[name], "MlpPolicy")
    )
    model = kind(policy, envs[0], batch_size=8, policy_kwargs={"net_arch": [8]}, seed=0, **own)
    tests, stop = EvalCallback(envs[1], n_eval_episodes=2, eval_freq=15, verbose=0), Stop(stop_at)
    try:
        model.learn(96, [stop, tests])
    finally:
        [env.close() for env in envs]
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return (
        list(map(bits, model.policy.parameters())),
        stop.rewards,
        returns,
        tests.last_mean_reward,
        model._n_updates,
    )


@pytest.mark.parametrize(
    ("name", "task", "wrap"),
    [
        ("SAC", "Pendulum-v1", ""),
        thorough("SAC", "HalfCheetah-v5", "normalised"),
        slow("TD3", "Pendulum-v1", "workers"),
        slow("DQN", "CartPole-v1", ""),
        thorough("PPO", "Hopper-v5", "normalised"),
        thorough("PPO", "CartPole-v1", "workers"),
        slow("RecurrentPPO", "CartPole-v1", ""),
    ],
)
def test_stable_baselines3(name, task, wrap):
    whole, resumed = interrupted(stable_baselines3, 20, name, task, wrap)
    assert (resumed, len(resumed[1])) == (whole, 48)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "task"), [("PPO", "Pendulum-v1"), ("DQN", "CartPole-v1")])
def test_a_divided_training(name, task):
    whole, resumed = interrupted(
        stable_baselines3, 21, name, task, "normalised" * (name == "PPO"), batch="split"
    )
    assert resumed == whole


def online(stop_at, name, task):
    def callback(algo, epoch, step):
        steps.append(step)
        if step == stop_at:
            signal_last_rank()

    d3rlpy.seed(0)
    algo, steps, envs = create(name), [], [gym.make(task, max_episode_steps=13) for _ in range(2)]
    for number, env in enumerate(envs):
        env.reset(seed=number), env.action_space.seed(number)
    replay = d3rlpy.dataset.create_fifo_replay_buffer(40, env=envs[0])
    hvdrl.forget(steps)
    given = {"eval_env": envs[1], "eval_n_trials": 2, "random_steps": 5, "callback": callback}
    algo.fit_online(envs[0], replay, n_steps=60, n_steps_per_epoch=20, **given, **QUIET)
    weights = {name: bits(tensor) for name, tensor in tensors(algo).items()}
    return len(steps), weights, [own.rewards.tolist() for own in replay.episodes], envs[1].np_random.random()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "task"), [slow("SAC", "Pendulum-v1"), ("TD3", "Hopper-v5"), slow("DQN", "CartPole-v1")]
)
def test_d3rlpy(name, task):
    whole, resumed = interrupted(online, 30, name, task)
    assert (resumed[0] <= 30, resumed[1:]) == (True, whole[1:])


@pytest.mark.thorough
def test_without_buffers_updates_wait_for_another_warm_up():
    preempted(
        online,
        30,
        "SAC",
        "Pendulum-v1",
        checkpoint_dir="first",
        checkpoint_every=30,
        checkpoint_buffers=False,
    )
    steps, _, episodes, _ = hvdrl.distribute(online, checkpoint_dir=moved())(None, "SAC", "Pendulum-v1")
    assert (steps, sum(map(len, episodes))) == (30, 30)


def trainer(stop_at, name, vector, task=None):
    def training_fn(epoch, step):
        if step == stop_at:
            signal_last_rank()

    np.random.seed(0), torch.manual_seed(0)
    own_task, make_algorithm = RECIPES[name]
    make_env = TASKS[own_task] if task is None else partial(shaped_like_pendulum, task)
    algorithm, envs, tested, best = (
        make_algorithm(),
        VectorEnvNormObs(vector([make_env] * 2)),
        vector([make_env]),
        [],
    )
    envs.seed(1), tested.seed(2)
    tests = {"test_collector": collector(algorithm, tested), "test_step_num_episodes": 1, "max_epochs": 3}
    source = collector(algorithm, envs)
    try:
        stats, seen = run(
            algorithm, source, training_fn=training_fn, save_best_fn=lambda _: best.append(1), **tests
        )
    finally:
        envs.close(), tested.close()
    return (
        list(map(bits, algorithm.parameters())),
        [own.tolist() for own in seen],
        stats.best_reward,
        len(best),
    )


def shaped_like_pendulum(task):
    env = gym.make(task, max_episode_steps=13)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:3], gym.spaces.Box(-np.inf, np.inf, (3,)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "vector", "task"),
    [
        slow("PPO", DummyVectorEnv, None),
        slow("DQN", SubprocVectorEnv, None),
        ("SAC", DummyVectorEnv, "InvertedPendulum-v5"),
        slow("ICMOffPolicyWrapper", DummyVectorEnv, None),
    ],
)
def test_tianshou(name, vector, task):
    whole, resumed = interrupted(trainer, 32, name, vector, task, every=16)
    assert resumed == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_divided_tianshou_training(name):
    whole, resumed = interrupted(trainer, 32, name, DummyVectorEnv, every=16, batch="split")
    assert resumed == whole
