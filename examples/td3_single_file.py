"""TD3 (Fujimoto et al., 2018) on Pendulum, in one file that knows nothing of ranks.

python examples/td3_single_file.py
hvdrl run -np 2 examples/td3_single_file.py
"""

import argparse
import copy
import random
import time

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

OBSERVATION_SIZE, MAX_TORQUE = 3, 2.0
GAMMA, TAU, BATCH = 0.98, 0.01, 128
EXPLORATION_NOISE, TARGET_NOISE, TARGET_NOISE_LIMIT = 0.1, 0.2, 0.5
POLICY_DELAY = 2


def mlp(inputs: int, *last: nn.Module) -> nn.Sequential:
    hidden = [nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, 1), *last)


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.twins = nn.ModuleList(mlp(OBSERVATION_SIZE + 1) for _ in range(2))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([observations, actions], dim=1)
        return torch.cat([twin(inputs) for twin in self.twins], dim=1)


@torch.no_grad()
def evaluate(actor: nn.Module, episodes: int) -> float:
    envs = gym.make_vec("Pendulum-v1", episodes, vectorization_mode="sync")
    observations, _ = envs.reset(seed=10_000)
    returns = np.zeros(episodes)
    for _ in range(200):
        actions = actor(torch.as_tensor(observations)).numpy()
        observations, rewards, *_ = envs.step(MAX_TORQUE * actions)
        returns += rewards
    return float(returns.mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--warm-up", type=int, default=1000, help="steps of random actions")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    writer = SummaryWriter(f"runs/td3_{args.seed}_{time.time():.0f}")
    env = gym.make("Pendulum-v1")

    actor, critics = mlp(OBSERVATION_SIZE, nn.Tanh()), Critics()
    target_actor, target_critics = copy.deepcopy(actor), copy.deepcopy(critics)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=1e-3)
    critic_optimizer = torch.optim.Adam(critics.parameters(), lr=1e-3)

    # A row is (observation, action, reward, next observation). Pendulum has no terminal states.
    columns = [OBSERVATION_SIZE, 1, 1, OBSERVATION_SIZE]
    replay = np.zeros((args.steps, sum(columns)), dtype=np.float32)
    observation, _ = env.reset(seed=args.seed)
    episode_return = 0.0

    for step in range(args.steps):
        if step < args.warm_up:
            action = np.random.uniform(-1, 1, size=1)
        else:
            action = actor(torch.as_tensor(observation)).detach().numpy()
            action = np.clip(action + np.random.normal(0, EXPLORATION_NOISE), -1, 1)
        next_observation, reward, terminated, truncated, _ = env.step(MAX_TORQUE * action)
        replay[step] = [*observation, *action, reward, *next_observation]
        observation, episode_return = next_observation, episode_return + float(reward)
        if terminated or truncated:
            writer.add_scalar("episode_return", episode_return, step + 1)
            observation, episode_return = env.reset()[0], 0.0
        if step < args.warm_up:
            continue

        batch = torch.as_tensor(replay[np.random.randint(step + 1, size=BATCH)])
        observations, actions, rewards, next_observations = batch.split(columns, dim=1)
        with torch.no_grad():
            noise = (TARGET_NOISE * torch.randn_like(actions)).clamp(-TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT)
            next_actions = (target_actor(next_observations) + noise).clamp(-1, 1)
            targets = rewards + GAMMA * target_critics(next_observations, next_actions).amin(1, keepdim=True)
        critic_loss = (critics(observations, actions) - targets).square().mean()
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()

        if step % POLICY_DELAY == 0:
            actor_loss = -critics(observations, actor(observations))[:, 0].mean()
            actor_optimizer.zero_grad()
            actor_loss.backward()
            actor_optimizer.step()
            for network, target in [(actor, target_actor), (critics, target_critics)]:
                for parameter, old in zip(network.parameters(), target.parameters(), strict=True):
                    old.data.lerp_(parameter.data, TAU)
        if step % 1000 == 0:
            writer.add_scalar("critic_loss", critic_loss.item(), step)
            print(f"step {step}: critic loss {critic_loss.item():.3f}")

    writer.close()
    torch.save(actor.state_dict(), "td3_actor.pt")
    print(f"mean return: {evaluate(actor, episodes=100):.1f}")
