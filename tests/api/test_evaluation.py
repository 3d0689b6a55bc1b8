"""`hvdrl.evaluate`, and the libraries' own evaluators."""

import random

import d3rlpy
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

import hvdrl
from hvdrl.data.streams import Globals
from tests.adapters.d3rlpy import support as d3
from tests.adapters.test_sb3 import create

on_ranks = pytest.mark.ranks(2, 3, via=["mpi"])


class Counting(gym.Wrapper):
    episodes = 0

    def step(self, action):
        result = super().step(action)
        self.episodes += result[2] or result[3]
        return result


class Tasks(Counting):
    """Its nth episode pays n, and succeeds."""

    def step(self, action):
        number = self.episodes % 6
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, number, terminated, truncated, {"is_success": number > 3}


def by_hand(act, seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    env, total = gym.make("Pendulum-v1", max_episode_steps=5), 0
    observation, _ = env.reset(seed=seed)
    for _ in range(5):
        observation, reward, *_ = env.step(act(observation))
        total += reward
    return total


@pytest.mark.ranks(2, 3, via=["mpi"], job=False)
@pytest.mark.parametrize("episodes", [1, 7])
def test_the_numbers_are_those_of_one_process(episodes):
    def noisy(observation):
        return observation[:1] + random.random() + np.random.rand() + torch.rand(1).item()

    def make():
        made.append(gym.make("Pendulum-v1", max_episode_steps=5))
        return made[-1]

    def train():
        with hvdrl.training():
            before = repr(Globals.read())
            result = hvdrl.evaluate(noisy, make, episodes, seed=40)
            assert repr(Globals.read()) == before
        return result

    made = []
    result = hvdrl.distribute(train)()
    assert result.returns.tolist() == [by_hand(noisy, seed) for seed in range(40, 40 + episodes)]
    assert (result.lengths.tolist(), result.mean) == ([5] * episodes, np.mean(result.returns))
    assert (hvdrl.sum(len(made)), len(made) <= -(-episodes // hvdrl.size())) == (episodes, True)


def test_a_module_acts_in_evaluation_mode():
    policy = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Dropout())
    result = hvdrl.evaluate(policy, lambda: gym.make("Pendulum-v1", max_episode_steps=5), 1, 3)
    assert policy[1].training
    assert result.mean == by_hand(
        lambda observation: policy[0](torch.tensor(observation)).detach().numpy(), 3
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((object(), "CartPole-v1"), "model.predict"),
        ((abs, 3), "function or a name"),
        ((abs, abs, 0), "1 or more"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        hvdrl.evaluate(*arguments)


@on_ranks
@pytest.mark.parametrize("kind", [Counting, Tasks])
def test_stable_baselines3_shares_random_episodes_and_not_a_list_of_tasks(kind):
    env = kind(gym.make("Pendulum-v1", max_episode_steps=1))
    callback = EvalCallback(Monitor(env), n_eval_episodes=6, eval_freq=8, log_path=".", verbose=0)
    create("A2C", n_steps=8).learn(16, callback)
    first, second = callback.evaluations_results
    assert hvdrl.gather(second) == [second] * hvdrl.size()
    if kind is Tasks:
        assert (sorted(first), sorted(second), sum(callback.evaluations_successes[1])) == (
            [*range(6)],
            [*range(6)],
            2,
        )
    else:
        assert (len({*first, *second}), env.episodes) == (12, 12 // hvdrl.size())


@on_ranks
def test_d3rlpys_evaluators_are_shared_and_give_their_own_values():
    metrics, algo, env = (
        d3rlpy.metrics,
        d3.create("SAC"),
        Counting(gym.make("Pendulum-v1", max_episode_steps=3)),
    )
    data = d3.buffer(d3.record())
    exact = {
        "td": metrics.TDErrorEvaluator(),
        "start": metrics.InitialStateValueEstimationEvaluator(),
        "one": metrics.ContinuousActionDiffEvaluator(data.episodes[:1]),
        "advantage": metrics.DiscountedSumOfAdvantageEvaluator(data.episodes[1:]),
    }
    ((_, scores),) = algo.fit(
        data, 2, 2, evaluators={**exact, "env": metrics.EnvironmentEvaluator(env, 6)}, **d3.QUIET
    )
    assert {name: scores[name] for name in exact} == pytest.approx(
        {name: e(algo, data) for name, e in exact.items()}
    )
    assert (env.episodes, hvdrl.gather(scores["env"])) == (6 // hvdrl.size(), [scores["env"]] * hvdrl.size())
