"""Under `sooner`, what a library counts in steps comes where it does in one process, and the records are true."""

import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest
import torch
from d3rlpy import LoggingStrategy
from stable_baselines3.common.callbacks import ConvertCallback
from tianshou.env import DummyVectorEnv
from tianshou.utils import LazyLogger

import hvdrl
from tests.adapters import test_sb3
from tests.adapters.d3rlpy.support import create
from tests.adapters.tianshou.recipes import RECIPES, TASKS, recorded
from tests.adapters.tianshou.test_trainers import collector, run

pytestmark = [pytest.mark.thorough, pytest.mark.ranks(2, via=["mpi"], sooner=True)]


def test_a_target_is_renewed_as_often_and_a_loaded_buffer_keeps_its_room():
    model, targets, sizes = (
        test_sb3.create("DQN", train_freq=16, gradient_steps=4, target_update_interval=2),
        set(),
        [],
    )

    def note(*_):
        return targets.add(next(model.q_net_target.parameters()).sum().item()) or True

    for _ in range(3):
        model.learn(64, ConvertCallback(note), reset_num_timesteps=False)
        sizes.append(model.replay_buffer.buffer_size)
        model.save_replay_buffer("replay.pkl")
        model.load_replay_buffer("replay.pkl")
    assert (len(targets), model._n_updates, min(sizes) >= 500) == (11, 22, True)
    saved = pickle.loads(Path("replay.pkl").read_bytes())
    assert (saved.size(), saved.buffer_size) == (192, 1000)
    model.save("model")
    hvdrl.barrier()
    used = type(model).load("model").retuned_by_sooner
    assert (used, model.logger.name_to_value["train/learning_rate"]) == (
        {"ranks": 2, "batch_size": 16, "rate_factor": 2},
        2e-4,
    )


@pytest.mark.ranks(2, via=["mpi"], sooner=True, lr_scale="none")
def test_no_scale_keeps_the_rate():
    model, rates = test_sb3.create("PPO", learning_rate=1e-3), set()
    model.policy.optimizer.register_step_pre_hook(lambda own, *_: rates.add(own.param_groups[0]["lr"]))
    model.learn(32)
    assert rates == {1e-3}


def test_a_small_count_is_not_scaled_twice():
    with pytest.raises(hvdrl.UnsupportedError, match="learning_starts a second time"):
        test_sb3.create("DQN", learning_starts=hvdrl.scale_count(20)).learn(64)
    assert test_sb3.create("DQN", learning_starts=10).learn(32).num_timesteps == 32


def test_d3rlpy_keeps_its_log_points():
    given = {"update_interval": 4, "logging_steps": 20, "logging_strategy": LoggingStrategy.STEPS}
    named = {"experiment_name": "dqn", "with_timestamp": False, "show_progress": False}
    create("DQN").fit_online(gym.make("CartPole-v1"), n_steps=120, n_steps_per_epoch=60, **given, **named)
    hvdrl.barrier()
    if hvdrl.is_main():
        rows = Path("d3rlpy_logs/dqn/loss.csv").read_text().split()
        assert [int(row.split(",")[1]) for row in rows][-5:] == [40, 60, 80, 100, 120]
        assert (
            json.loads(Path("d3rlpy_logs/dqn/params.json").read_text())["retuned_by_sooner"]["batch_size"]
            == 16
        )


def test_tianshous_functions_get_the_scripts_steps():
    algorithm, saved = RECIPES["DQN"][1](), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(algorithm.optim._optim, 0.5)
    source, tested = (collector(algorithm, DummyVectorEnv([TASKS["discrete"]])) for _ in range(2))

    class Logger(LazyLogger):
        def save_data(self, epoch, env_step, update_step, save_checkpoint_fn=None):
            saved.append((epoch, env_step))

    tests = {"test_collector": tested, "test_step_num_episodes": 1, "test_fn": lambda *_: scheduler.step()}
    run(algorithm, source, logger=Logger(), **tests)
    assert (saved, scheduler.last_epoch) == ([(1, 32), (2, 64)], 3)


def test_tianshous_other_intervals():
    algorithm, seen = RECIPES["DiscreteBCQ"][1](), set()
    algorithm.freq = 10
    algorithm.optim._optim.register_step_pre_hook(lambda *_: seen.add(algorithm.freq))
    run(algorithm, recorded("discrete"))
    assert seen == {5}


@pytest.mark.slow
@pytest.mark.ranks(2, via=["mpi"], job=False)
@pytest.mark.parametrize("options", [{"sooner": True}, {"batch": "split"}])
def test_the_warm_up_of_tianshous_high_level_api_is_shared_out(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "rliable", mock.Mock())  # It is imported for plots only.
    from tianshou.highlevel import config, env, experiment

    def train():
        envs = env.EnvFactoryRegistered(task="CartPole-v1", venv_type=env.VectorEnvType.DUMMY)
        sizes = {"num_training_envs": 2, "num_test_envs": 1, "batch_size": 8, "start_timesteps": 40}
        training = config.OffPolicyTrainingConfig(
            max_epochs=1, epoch_num_steps=16, collection_step_num_env_steps=8, **sizes
        )
        quiet = experiment.ExperimentConfig(persistence_enabled=False, watch=False, log_file_enabled=False)
        result = experiment.DQNExperimentBuilder(envs, quiet, training).build().run()
        return hvdrl.sum(len(result.world.training_collector.buffer))

    assert hvdrl.distribute(train, **options)() == 40 + 16
