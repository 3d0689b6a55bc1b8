"""d3rlpy's and Stable-Baselines3's own loops resume."""

from pathlib import Path

import d3rlpy
import gymnasium as gym
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import hvdrl
from tests.adapters.d3rlpy.support import QUIET, buffer, create, record, tensors
from tests.resume.support import moved, preempted, saved_steps, signal_last_rank
from tests.support.models import assert_same_everywhere, bits

on_ranks = pytest.mark.ranks(2, via=["mpi"], job=False)


def as_bits(named):
    return {name: bits(tensor) for name, tensor in named.items()}


@pytest.mark.thorough
@on_ranks
@pytest.mark.parametrize("name", ["SAC", "TD3", "DiscreteCQL", "DecisionTransformer"])
def test_d3rlpy_fit_is_exact(name):
    def fit(stop_at=None):
        def callback(algo, epoch, step):
            steps.append(step)
            if step == stop_at:
                signal_last_rank()

        d3rlpy.seed(0)
        small = {"context_size": 3, "num_layers": 1, "max_timestep": 20} if "Trans" in name else {}
        algo, steps = create(name, **small), []
        data = buffer(record(task="CartPole-v1" if "Discrete" in name else "Pendulum-v1"))
        epochs = algo.fit(data, n_steps=12, n_steps_per_epoch=4, callback=callback, show_progress=False)
        losses = [{k: v for k, v in metrics.items() if "time" not in k} for _, metrics in epochs or ()]
        return steps, losses, as_bits(tensors(algo))

    preempted(fit, 7, checkpoint_dir="first", checkpoint_every=7)
    steps, *resumed = hvdrl.distribute(fit, checkpoint_dir=moved())()
    (logs,) = Path("d3rlpy_logs").iterdir()
    assert sorted(path.name for path in logs.glob("*.d3")) == ["model_12.d3", "model_4.d3", "model_8.d3"]
    assert (steps, *resumed) == ([8, 9, 10, 11, 12], *hvdrl.distribute(fit)()[1:])


@pytest.mark.thorough
@on_ranks
@pytest.mark.parametrize("buffers", [False, True])
def test_d3rlpy_fit_online_goes_on(buffers):
    def fit(stop_at=None):
        def callback(algo, epoch, step):
            seen[step] = algo.grad_step, replay.transition_count, as_bits(tensors(algo))
            if step == stop_at:
                signal_last_rank()

        env, algo = gym.make("Pendulum-v1", max_episode_steps=10), create("SAC")
        replay = d3rlpy.dataset.create_fifo_replay_buffer(500, env=env)
        algo.fit_online(env, replay, n_steps=60, n_steps_per_epoch=20, callback=callback, **QUIET)
        assert_same_everywhere(tensors(algo))

    seen = {}
    preempted(fit, 30, checkpoint_dir="first", checkpoint_every=30, checkpoint_buffers=buffers)
    before, seen = seen[30], {}
    hvdrl.distribute(fit, checkpoint_dir=moved(), checkpoint_buffers=buffers)()
    assert list(seen) == list(range(31, 61))
    if buffers:
        assert seen[31][:2] == (before[0] + 1, before[1])
    else:
        assert seen[31] == (before[0], 0, before[2])
    assert seen[60][0] > before[0] + 10


@pytest.mark.thorough
@on_ranks
@pytest.mark.parametrize(("name", "buffers"), [("PPO", False), ("SAC", False), ("SAC", True), ("DQN", True)])
def test_stable_baselines3_goes_on(name, buffers):
    def learn(stop_at=None):
        def callback(local, _):
            model = local["self"]
            replay = getattr(model, "replay_buffer", None)
            state = as_bits(model.policy.state_dict()), model._n_updates
            seen[model.num_timesteps] = state, replay and replay.pos, env.obs_rms.count
            if model.num_timesteps == stop_at:
                signal_last_rank()
            return True

        env = VecNormalize(make_vec_env("CartPole-v1" if name == "DQN" else "Pendulum-v1"))
        own = {"n_steps": 16, "n_epochs": 1} if name == "PPO" else {"learning_starts": 8, "buffer_size": 99}
        model = getattr(sb3, name)(
            "MlpPolicy", env, batch_size=8, policy_kwargs={"net_arch": [8]}, seed=0, **own
        )
        model.learn(64, callback)
        assert_same_everywhere(model.policy)

    seen = {}
    hvdrl.distribute(learn)()
    (expected, position, _), seen = seen[33], {}
    preempted(learn, 32, checkpoint_dir="first", checkpoint_every=32, checkpoint_buffers=buffers)
    assert saved_steps("first") == [32]
    seen = {}
    hvdrl.distribute(learn, checkpoint_dir=moved(), checkpoint_buffers=buffers)()
    assert list(seen) == list(range(33, 65))
    assert seen[33][:2] == (expected, position and position * buffers)
    assert seen[33][2] > 64  # Both ranks' observations.
    assert seen[64][0][1] > expected[1]
