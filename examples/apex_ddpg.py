"""Ape-X DDPG (Horgan et al., 2018) on MountainCarContinuous, with hvdrl's public calls.

Each rank has several actors and one shard of the prioritised replay. The ranks together are one learner.

hvdrl run -np 2 examples/apex_ddpg.py
"""

import argparse
import copy
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import hvdrl

TASK, GOAL = "MountainCarContinuous-v0", 90
GAMMA, N_STEPS, TAU = 0.99, 3, 0.01
ALPHA, BETA = 0.6, 0.4  # How much priorities count, and how much of their bias is undone.
CENTRE, SCALE = np.array([[-0.3, 0], [0.9, 0.07]], np.float32)


def mlp(inputs: int, *last: nn.Module) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1), *last
    )


class Learner:
    def __init__(self) -> None:
        self.device = hvdrl.device()
        self.policy, self.critic = mlp(2, nn.Tanh()).to(self.device), mlp(3).to(self.device)
        self.policy_target, self.critic_target = copy.deepcopy(self.policy), copy.deepcopy(self.critic)
        self.policy_optimizer = torch.optim.Adam(self.policy.parameters(), 3e-4)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 1e-3)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.policy(torch.as_tensor(observations, device=self.device)).cpu().numpy()

    def errors(self, rows: np.ndarray) -> Tensor:
        """Of the critic, on rows of observation, action, n-step return, discount and later observation."""
        pair, returns, discount, later = torch.as_tensor(rows, device=self.device).split([3, 1, 1, 2], 1)
        with torch.no_grad():
            target = returns + discount * self.critic_target(torch.cat([later, self.policy_target(later)], 1))
        return (self.critic(pair) - target)[:, 0]

    def update(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        errors = self.errors(rows)
        self.critic_optimizer.zero_grad()
        (torch.as_tensor(weights).to(errors) * errors**2).mean().backward()
        self.critic_optimizer.step()

        observations = torch.as_tensor(rows[:, :2], device=self.device)
        self.policy_optimizer.zero_grad()
        value = self.critic(torch.cat([observations, self.policy(observations)], 1))
        (-value.mean()).backward(inputs=list(self.policy.parameters()))
        self.policy_optimizer.step()

        with torch.no_grad():
            for net, target in [(self.policy, self.policy_target), (self.critic, self.critic_target)]:
                for weight, slow in zip(net.parameters(), target.parameters(), strict=True):
                    slow.lerp_(weight, TAU)
        return errors.detach().cpu().numpy()


class Actor:
    """Explores with Ornstein-Uhlenbeck noise of its own scale, and turns its steps into n-step rows."""

    def __init__(self, sigma: float) -> None:
        self.sigma, self.noise = sigma, 0.0
        self.env = make_env()
        self.observation = self.env.reset(seed=np.random.randint(2**31))[0]
        self.recent: deque[tuple[np.ndarray, float, float]] = deque()

    def step(self, greedy: float) -> list[list[float]]:
        self.noise += -0.15 * self.noise + self.sigma * np.random.randn()
        action = float(np.clip(greedy + self.noise, -1, 1))
        later, reward, terminated, truncated, _ = self.env.step(np.array([action], np.float32))
        self.recent.append((self.observation, action, 0.1 * float(reward)))
        rows = []
        while len(self.recent) >= (1 if terminated or truncated else N_STEPS):
            returns = sum(GAMMA**age * reward for age, (_, _, reward) in enumerate(self.recent))
            discount = 0 if terminated else GAMMA ** len(self.recent)
            observation, action, _ = self.recent.popleft()
            rows.append([*observation, action, returns, discount, *later])
        self.observation = self.env.reset()[0] if terminated or truncated else later
        return rows


class ReplayShard:
    def __init__(self, capacity: int) -> None:
        self.rows, self.priorities = np.zeros((capacity, 7), np.float32), np.zeros(capacity)
        self.added = 0

    def add(self, rows: np.ndarray, errors: np.ndarray) -> None:
        places = (self.added + np.arange(len(rows))) % len(self.rows)
        self.rows[places] = rows
        self.prioritise(places, errors)
        self.added += len(rows)

    def prioritise(self, places: np.ndarray, errors: np.ndarray) -> None:
        self.priorities[places] = (np.abs(errors) + 1e-3) ** ALPHA

    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Places and importance weights.

        Every rank gives the same share of a step's batch, so in the whole job a row's chance is its chance in
        its shard, divided by the number of ranks. Weights are scaled by the smallest chance on any rank.
        """
        priorities = self.priorities[: self.added]
        ends = priorities.cumsum()
        places = ends.searchsorted(np.random.random(count) * ends[-1])
        smallest = min(hvdrl.gather(priorities.min() / ends[-1]))
        return places, (priorities[places] / ends[-1] / smallest) ** -BETA


def make_env() -> gym.Env[Any, Any]:
    env = gym.make(TASK)
    return gym.wrappers.TransformObservation(env, lambda state: (state - CENTRE) / SCALE, None)


def play(learner: Learner, seed: int) -> float:
    env, total, ended = make_env(), 0.0, False
    observation = env.reset(seed=seed)[0]
    while not ended:
        observation, reward, terminated, truncated, _ = env.step(learner.act(observation))
        total, ended = total + float(reward), terminated or truncated
    return total


@hvdrl.distribute
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="of each actor, at most")
    parser.add_argument("--warm-up", type=int, default=1000)
    parser.add_argument("--actors", type=int, default=4, help="on each rank")
    parser.add_argument("--episodes", type=int, default=50, help="of the last evaluation")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)

    learner, replay = Learner(), ReplayShard(50_000)
    sigmas = np.linspace(0.6, 0.1, args.actors * hvdrl.size())  # No two actors of the job explore alike.
    actors = [Actor(sigma) for sigma in sigmas[hvdrl.rank() :: hvdrl.size()]]

    def evaluate(seeds: range) -> float:
        return float(np.mean(hvdrl.spread(lambda seed: play(learner, seed), seeds)))

    for step in range(1, args.steps + 1):
        greedy = learner.act(np.stack([actor.observation for actor in actors]))[:, 0]
        if new := [row for actor, action in zip(actors, greedy, strict=True) for row in actor.step(action)]:
            rows = np.array(new, np.float32)
            with torch.no_grad():
                replay.add(rows, learner.errors(rows).cpu().numpy())
        if step > args.warm_up:
            places, weights = replay.sample(128)
            replay.prioritise(places, learner.update(replay.rows[places], weights))
            if step % 500 == 0:
                score = evaluate(range(10))
                hvdrl.log({"return": score}, step)
                print(f"step {step}: {score:.1f}", flush=True)
                if score >= GOAL + 1:
                    break
    print(f"mean return: {evaluate(range(1000, 1000 + args.episodes)):.1f}")
    torch.save(learner.policy.state_dict(), "apex_policy.pt")


if __name__ == "__main__":
    main()
