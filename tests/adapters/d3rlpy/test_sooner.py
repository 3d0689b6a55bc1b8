"""d3rlpy under `sooner`."""

from pathlib import Path

import d3rlpy
import gymnasium as gym
import pytest
from d3rlpy.optimizers import AdamFactory, CosineAnnealingLRFactory

import hvdrl
from hvdrl.data import pace
from tests.adapters.d3rlpy.support import QUIET, buffer, compare_ranks, create, record, tensors
from tests.resume.support import moved, preempted, signal_last_rank
from tests.support.models import bits
from tests.support.watching import rates_at_each_step

on_ranks = pytest.mark.ranks(2, 3, via=["mpi"], sooner=True)


@on_ranks
def test_fit_takes_fewer_steps_and_leaves_the_same_files():
    ranks, steps, epochs, taus = hvdrl.size(), [], [], set()
    cosine = AdamFactory(lr_scheduler_factory=CosineAnnealingLRFactory(T_max=160))
    algo = create("SAC", tau=0.5, critic_learning_rate=0.001, actor_optim_factory=cosine)

    def callback(algo, epoch, step):
        steps.append(step)
        taus.add(algo.impl._tau)

    with rates_at_each_step() as used:
        algo.fit(
            buffer(),
            160,
            80,
            callback=callback,
            epoch_callback=lambda *a: epochs.append(a[1:]),
            show_progress=False,
        )
    compare_ranks(algo)
    assert (algo.grad_step, taus) == ({2: 80, 3: 54}[ranks], {1 - 0.5**ranks})
    assert (steps, epochs) == (list(range(1, 161)), [(1, 80), (2, 160)])
    rates = used[algo.impl.q_function_optim]
    assert (rates[0], rates[pace.RAMP], rates[-1]) == pytest.approx((0.001, 0.001 * ranks, 0.001 * ranks))
    assert algo.impl.policy_optim.param_groups[0]["lr"] == pytest.approx(0, abs=1e-12)
    (logs,) = Path("d3rlpy_logs").iterdir()
    assert sorted(path.name for path in logs.glob("*.d3")) == ["model_160.d3", "model_80.d3"]
    assert algo.impl._tau == d3rlpy.load_learnable(str(logs / "model_80.d3")).impl._tau == 0.5


@on_ranks
def test_fit_online():
    ranks, explored, intervals = hvdrl.size(), [], set()

    class Explorer:
        def sample(self, algo, x, step):
            explored.append(step)
            intervals.add(algo.impl._target_update_interval)
            return [0]

    env, algo = gym.make("CartPole-v1", max_episode_steps=5), create("DQN", target_update_interval=60)
    replay = d3rlpy.dataset.create_fifo_replay_buffer(60, env=env)
    algo.fit_online(env, replay, Explorer(), 240, 120, update_start_step=60, random_steps=30, **QUIET)
    compare_ranks(algo)
    assert (algo.grad_step, replay.transition_count, min(intervals)) == (
        180 // ranks,
        60 // ranks,
        60 // ranks,
    )
    assert explored == list(range(30, 241, ranks))


@on_ranks
def test_an_epoch_that_cannot_be_divided_is_refused():
    algo = create("SAC")
    with pytest.raises(hvdrl.UnsupportedError, match="sooner cannot scale n_steps_per_epoch=1"):
        algo.fit(buffer(), 6, 1, **QUIET)
    with pytest.raises(hvdrl.UnsupportedError, match="n_steps a second time"):
        algo.fit(buffer(), hvdrl.scale_count(6000), 1000, **QUIET)


@pytest.mark.ranks(2, 3, via=["mpi"], job=False)
@pytest.mark.parametrize("name", ["TD3", "DiscreteDecisionTransformer"])
def test_a_resumed_fit_is_exact(name):
    def fit(stop_at=None):
        def callback(algo, epoch, step):
            steps.append(step)
            if step == stop_at:
                signal_last_rank()

        d3rlpy.seed(0)
        small = (
            {"context_size": 3, "num_layers": 1, "num_heads": 1, "max_timestep": 20}
            if "Trans" in name
            else {}
        )
        algo, steps = create(name, **small), []
        hvdrl.forget(steps)
        algo.fit(
            buffer(record(task="CartPole-v1" if small else "Pendulum-v1")), 36, 12, callback=callback, **QUIET
        )
        return steps, {key: bits(tensor) for key, tensor in tensors(algo).items()}

    preempted(fit, 18, checkpoint_dir="first", checkpoint_every=18, sooner=True)
    resumed = hvdrl.distribute(fit, checkpoint_dir=moved(), sooner=True)()
    assert resumed == (list(range(19, 37)), hvdrl.distribute(fit, sooner=True)()[1])
