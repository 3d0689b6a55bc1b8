"""Stable-Baselines3, sb3-contrib and the RL Zoo."""

import os
import random

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

import hvdrl
from tests.support import tracking
from tests.support.models import assert_agreed, assert_distinct, assert_same_everywhere, of_rank
from tests.support.processes import hvdrl_run
from tests.support.watching import every_step_compared

on_ranks = pytest.mark.ranks(via=["mpi"])

ALGORITHMS = {
    name: kind
    for package in (sb3, sb3_contrib)
    for name in package.__all__
    if isinstance(kind := getattr(package, name), type) and issubclass(kind, BaseAlgorithm)
}
REFUSED = ("TRPO", "ARS")


def create(name, env=None, policy="MlpPolicy", **settings):
    kind = ALGORITHMS[name]
    defaults = {"seed": 1, "policy_kwargs": {"net_arch": [8]}}
    if issubclass(kind, OnPolicyAlgorithm):
        defaults |= {"n_steps": 16} | ({} if name == "A2C" else {"batch_size": 8})
    elif name != "ARS":
        defaults |= {"learning_starts": 16, "batch_size": 8, "buffer_size": 1000}
    if name == "RecurrentPPO":
        policy, defaults["policy_kwargs"]["lstm_hidden_size"] = "MlpLstmPolicy", 8
    if name == "MaskablePPO":
        env = InvalidActionEnvDiscrete(dim=6, n_invalid_actions=2)
    return kind(policy, env or ("CartPole-v1" if "DQN" in name else "Pendulum-v1"), **defaults | settings)


def experience(model):
    buffer = getattr(model, "rollout_buffer", None) or model.replay_buffer
    observations = buffer.observations
    return (observations["observation"] if isinstance(observations, dict) else observations)[:8].tolist()


@on_ranks
@pytest.mark.parametrize("name", ALGORITHMS)
def test_ranks_see_different_data_and_hold_one_model(name):
    model = create(name)
    if name in REFUSED:
        with pytest.raises(hvdrl.UnsupportedError, match=f"{name} writes its policy's weights without"):
            model.learn(32)
        return
    with every_step_compared():
        model.learn(32)
    assert_distinct(experience(model))
    assert_same_everywhere(model.policy)


@on_ranks
def test_her():
    env = BitFlippingEnv(n_bits=6, max_steps=6)
    model = create("DQN", env, "MultiInputPolicy", replay_buffer_class=sb3.HerReplayBuffer)
    with every_step_compared():
        model.learn(40)
    assert_distinct(experience(model))


@pytest.mark.ranks(usual=["mpi2"])
@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "MaskablePPO"])
def test_target_kl_trips_on_one_rank_only(name):
    limit = hvdrl.local(of_rank(1e9, 1e-9))
    model = create(name, target_kl=limit, learning_rate=0.1)
    with every_step_compared() as steps:
        model.learn(32)
    assert len(steps) == 2  # Of 40. A rollout's first minibatch has a KL of 0.
    assert (model.target_kl, type(model.target_kl)) == (limit, float)


@pytest.mark.ranks(usual=["mpi2"])
def test_training_after_episodes_of_different_lengths():
    env = gym.make("Pendulum-v1", max_episode_steps=of_rank(7, 11))
    model = create("TD3", env, train_freq=(1, "episode"), gradient_steps=-1, learning_starts=15)
    with every_step_compared():
        model.learn(30)
    assert (model.num_timesteps, model._n_updates) == (33, 22)


@pytest.mark.ranks(usual=["mpi2"])
@pytest.mark.parametrize(("name", "stopped_at"), [("PPO", 21), ("SAC", 21)])
def test_a_callback_that_stops_one_rank_and_a_second_learn(name, stopped_at):
    model = create(name)
    with every_step_compared():
        model.learn(100, callback=lambda *_: hvdrl.rank() == 0 or model.num_timesteps < stopped_at)
        assert model.num_timesteps == stopped_at
        model.learn(16, reset_num_timesteps=False)
    assert model.num_timesteps == stopped_at + 16


@pytest.mark.thorough
@on_ranks
@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_vec_normalize_monitors_evaluation_and_checkpoints(vec_env_cls):
    options = {"env_kwargs": {"max_episode_steps": 10}, "seed": 0}
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, monitor_dir="logs", vec_env_cls=vec_env_cls, **options))
    evaluation = callbacks.EvalCallback(
        VecNormalize(make_vec_env("Pendulum-v1", **options)), eval_freq=20, best_model_save_path="logs"
    )
    checkpoints = callbacks.CheckpointCallback(40, "logs")
    seen, update = [], env.obs_rms.update
    env.obs_rms.update = lambda rows: (seen.append(rows), update(rows))[1]
    model = create("PPO", env, n_steps=64, n_epochs=1, tensorboard_log="boards")
    model.learn(256, [evaluation, checkpoints])
    env.close()
    del env.obs_rms.update

    ranks = hvdrl.gather(seen)
    assert len({tuple(row) for own in ranks for row in own[0]}) == 4
    rows = np.concatenate([rows for own in ranks for rows in own]).astype(float)
    assert env.obs_rms.count == pytest.approx(len(rows), abs=1e-3)
    assert env.obs_rms.var == pytest.approx(rows.var(axis=0), rel=1e-4)
    results = [env.obs_rms.mean.tolist(), float(env.ret_rms.var), evaluation.best_mean_reward]
    assert hvdrl.gather(results) == [results] * 2
    assert len(load_results("logs")) == 4 * 12
    assert os.listdir("boards") == ["PPO_1"]
    saved = {name for name in os.listdir("logs") if name.endswith(".zip")}
    assert saved == {"best_model.zip", *(f"rl_model_{n}_steps.zip" for n in (80, 160, 240))}
    assert_same_everywhere(sb3.PPO.load("logs/best_model").policy)
    env.save("norm.pkl")
    assert VecNormalize.load("norm.pkl", make_vec_env("Pendulum-v1")).obs_rms.count == env.obs_rms.count


@on_ranks
def test_the_ranks_draw_alike_around_each_learn():
    for _ in range(2):
        gamma = random.uniform(0.9, 1)
        model = create("SAC", gamma=gamma, seed=None)
        assert_agreed([gamma, np.random.rand(), torch.rand(1).item()])
        assert_distinct(experience(model.learn(24)))


@pytest.mark.ranks(via=["mpi"], job=False)
def test_settings_that_differ_are_named():
    def learn(declare):
        return create(
            "PPO", gamma=declare(of_rank(0.91, 0.81)), clip_range=declare(of_rank(0.11, 0.21))
        ).learn(16)

    with pytest.raises(hvdrl.SyncError, match=r"gamma: 0.91 on rank 0, 0.81 on rank 1\n  clip_range: 0.11"):
        hvdrl.distribute(learn)(float)
    assert hvdrl.distribute(learn)(hvdrl.local).gamma == of_rank(0.91, 0.81)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@on_ranks
def test_a_curriculum_under_an_evaluation(name):
    class NextLevel(callbacks.BaseCallback):
        def _on_step(self):
            self.training_env.env_method("set_wrapper_attr", "g", self.parent.best_mean_reward / -1000)
            return True

    class StopOnOneRank(callbacks.BaseCallback):
        def _on_step(self):
            return hvdrl.is_main() or self.n_calls < 19

    env = make_vec_env("Pendulum-v1")
    evaluation = callbacks.EvalCallback(
        make_vec_env("Pendulum-v1"), NextLevel(), None, 1, 10, "log", verbose=0
    )
    model = create(name, env).learn(64, callback=[evaluation, StopOnOneRank()])
    assert_agreed([env.envs[0].unwrapped.g, evaluation.evaluations_results])
    assert (env.envs[0].unwrapped.g, model.num_timesteps) == (evaluation.best_mean_reward / -1000, 19)
    assert np.load("log/evaluations.npz")["timesteps"].tolist() == [10]


class OwnGenerator(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.rng = np.random.default_rng(5)

    def observation(self, observation):
        return self.rng.uniform(-1, 1, 3).astype(np.float32)


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.thorough)])
@on_ranks
def test_generators_and_normalisers_in_workers(method):
    env = SubprocVecEnv([lambda: gym.wrappers.NormalizeObservation(OwnGenerator())], method)
    assert_distinct(experience(create("PPO", env).learn(16)))
    (statistics,) = env.get_attr("obs_rms")
    env.close()
    assert_agreed(statistics.mean.tolist())
    assert round(statistics.count) == 34


@on_ranks
def test_save_load_and_go_on():
    model = create("SAC").learn(24)
    model.save("agent")
    model.save_replay_buffer("replay")
    loaded = sb3.SAC.load("agent", gym.make("Pendulum-v1"))
    loaded.load_replay_buffer("replay")
    assert experience(loaded) == experience(model)
    with every_step_compared():
        loaded.learn(8, reset_num_timesteps=False)
    assert sorted(os.listdir()) == ["agent.zip", "replay.pkl"]


@pytest.mark.parametrize("name", ["PPO", "SAC", "ARS"])
def test_one_process_is_the_plain_library(name):
    def train():
        model = create(name, **{"PPO": {"target_kl": 1e-4}, "SAC": {}, "ARS": {"n_delta": 1}}[name])
        model.learn(48, callback=lambda *_: True)
        return dict(model.policy.state_dict()), random.random(), np.random.rand(), torch.rand(1)

    torch.testing.assert_close(hvdrl.distribute(train, tracking=False)(), train(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_unedited_zoo_command(launch, folder):
    zoo = "-m rl_zoo3.train --algo ppo --env CartPole-v1 -n 1024 --eval-freq 512 --seed 0 -params normalize:True"
    ended = launch(*hvdrl_run(2), *zoo.split(), tracking=True)
    assert (ended.code, ended.left, "HvdrlWarning" in ended.err) == (0, [], False), ended
    (logs,) = (folder / "logs/ppo").iterdir()
    (run,) = tracking.runs(folder)
    metrics = run.data.metrics
    assert (run.info.status, run.data.params["sb3.type"], metrics["hvdrl/env_steps"]) == (
        "FINISHED",
        "PPO",
        2048,
    )
    episodes = load_results(logs)
    assert metrics["hvdrl/episodes"] == len(episodes)
    assert {"train/loss", "eval/mean_reward", "hvdrl/episode_return"} <= metrics.keys()
    assert zoo in (logs / "CartPole-v1/command.txt").read_text()
    for path in (logs / "CartPole-v1.zip", tracking.artifact(run, "model.zip")):
        assert sb3.PPO.load(path).num_timesteps == 1024
