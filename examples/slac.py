"""Stochastic latent actor-critic (Lee et al., 2020) on Pendulum, seen through 16 x 16 pixels.

    horovodrun -np 2 python examples/slac.py

The agent has four optimizers: a latent model, the critics, the actor and a bare `log_alpha`. One decorator
on its class distributes all four. Each loss is back-propagated and stepped before the next is computed,
from detached latents, so no step changes a weight that another loss's graph still needs.
"""

import argparse
import copy
from collections import deque
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import softplus

import hvdrl

PIXELS, FEATURES, Z1, Z2 = 16, 16, 4, 28
LATENT = Z1 + Z2
FRAMES = 3  # How many the actor sees. A replayed sequence has one more.
HISTORY = FRAMES * FEATURES + FRAMES - 1
ACTION_REPEAT, EPISODE_STEPS = 2, 100
GAMMA, TAU, TARGET_ENTROPY = 0.96, 0.01, -1.0
MODEL_BATCH, AGENT_BATCH = 32, 96

Policy = Callable[[np.ndarray, np.ndarray], np.ndarray]


class PixelPendulum:
    """Gymnasium's Pendulum, drawn as a soft line. One image shows the angle, and not the speed."""

    def __init__(self, seed: int) -> None:
        self.env = gym.make("Pendulum-v1")
        self.env.reset(seed=seed)
        self.grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, PIXELS)] * 2), axis=-1)

    def render(self, observation: np.ndarray) -> np.ndarray:
        tip = observation[:2]
        along = np.clip(self.grid @ tip, 0, 0.85)[..., None]
        return np.exp(-20 * np.square(self.grid - along * tip).sum(-1)).astype(np.float32)

    def episode(self, policy: Policy) -> list[tuple[np.ndarray, np.ndarray, float]]:
        """For each step: the latest images, the actions between them, and the last action's reward."""
        images = deque([self.render(self.env.reset()[0])] * FRAMES, maxlen=FRAMES + 1)
        actions = deque([np.zeros(1, np.float32)] * (FRAMES - 1), maxlen=FRAMES)
        sequences = []
        for _ in range(EPISODE_STEPS):
            action = policy(np.array(images)[-FRAMES:], np.array(actions)[1 - FRAMES :])
            outcomes = [self.env.step(2 * action) for _ in range(ACTION_REPEAT)]
            images.append(self.render(outcomes[-1][0]))
            actions.append(action)
            sequences.append((np.array(images), np.array(actions), sum(float(o[1]) for o in outcomes)))
        return sequences


def mlp(inputs: int, outputs: int, width: int = 128) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gaussian(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.network = mlp(inputs, 2 * outputs, width)

    def forward(self, *inputs: Tensor) -> Normal:
        mean, spread = self.network(torch.cat(inputs, dim=-1)).chunk(2, dim=-1)
        return Normal(mean, softplus(spread) + 1e-4, validate_args=False)


class LatentModel(nn.Module):
    """The latent is (z1, z2). Only z1 looks at the image; z2 follows the same dynamics in prior and posterior."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 4, stride=4),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(256, FEATURES),
            nn.Tanh(),
        )
        self.decoder = mlp(LATENT, PIXELS * PIXELS)
        self.first_z1, self.first_z2 = Gaussian(FEATURES, Z1), Gaussian(Z1, Z2)
        self.z1_prior, self.z1_posterior = Gaussian(Z2 + 1, Z1), Gaussian(FEATURES + Z2 + 1, Z1)
        self.next_z2 = Gaussian(LATENT + 1, Z2)
        self.reward = Gaussian(2 * LATENT + 1, 1)

    def features(self, images: Tensor) -> Tensor:
        return self.encoder(images.reshape(-1, 1, PIXELS, PIXELS)).reshape(*images.shape[:-2], FEATURES)

    def infer(self, features: Tensor, actions: Tensor) -> tuple[Tensor, list[Normal]]:
        """A latent for each image, and the posterior from which each z1 was drawn."""
        posteriors = [self.first_z1(features[:, 0])]
        z1 = posteriors[0].rsample()
        z2 = self.first_z2(z1).rsample()
        latents = [torch.cat([z1, z2], dim=-1)]
        for feature, action in zip(features[:, 1:].unbind(1), actions.unbind(1), strict=True):
            posteriors.append(self.z1_posterior(feature, z2, action))
            z1 = posteriors[-1].rsample()
            z2 = self.next_z2(z1, z2, action).rsample()
            latents.append(torch.cat([z1, z2], dim=-1))
        return torch.stack(latents, dim=1), posteriors

    def loss(self, images: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """The negative evidence lower bound of the sequences."""
        latents, (first, *later) = self.infer(self.features(images), actions)
        posterior = Normal(torch.stack([p.mean for p in later], 1), torch.stack([p.stddev for p in later], 1))
        kl = kl_divergence(first, Normal(0.0, 1.0)).sum()
        kl = kl + kl_divergence(posterior, self.z1_prior(latents[:, :-1, Z1:], actions)).sum()
        pixels = (self.decoder(latents) - images.flatten(2)).square().sum() / (2 * 0.1**2)
        reward = self.reward(latents[:, -2], actions[:, -1], latents[:, -1]).log_prob(rewards).sum()
        return (kl + pixels - reward) / len(images)


@hvdrl.distribute
class Slac:
    def __init__(self) -> None:
        self.model = LatentModel()
        self.actor = Gaussian(HISTORY, 1, width=128)
        self.critics = nn.ModuleList(mlp(LATENT + 1, 1) for _ in range(2))
        self.target_critics = copy.deepcopy(self.critics)
        self.log_alpha = torch.tensor(-2.0, requires_grad=True)
        self.model_optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), lr=1e-3)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), lr=1e-3)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], lr=1e-3)

    @torch.no_grad()
    def act(self, images: np.ndarray, actions: np.ndarray, explore: bool = False) -> np.ndarray:
        features = self.model.features(torch.as_tensor(images))
        policy = self.actor(features.flatten(), torch.as_tensor(actions).flatten())
        return (policy.sample() if explore else policy.mean).tanh().numpy()

    def sample_actions(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actor sees features and past actions, never the latent. Returns log-probabilities too."""
        policy = self.actor(features.flatten(1), actions.flatten(1))
        raw = policy.rsample()
        return raw.tanh(), policy.log_prob(raw) - torch.log1p(1e-6 - raw.tanh().square())

    def update_model(self, images: Tensor, actions: Tensor, rewards: Tensor) -> float:
        return descend(self.model_optimizer, self.model.loss(images, actions, rewards))

    def update_agent(self, images: Tensor, actions: Tensor, rewards: Tensor) -> dict[str, float]:
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            features = self.model.features(images)
            latent, next_latent = self.model.infer(features, actions)[0][:, -2:].unbind(1)
            next_action, log_prob = self.sample_actions(features[:, 1:], actions[:, 1:])
            value = q_values(self.target_critics, next_latent, next_action).amin(0) - alpha * log_prob
        errors = q_values(self.critics, latent, actions[:, -1]) - (rewards + GAMMA * value)
        critic_loss = descend(self.critic_optimizer, errors.square().mean())

        action, log_prob = self.sample_actions(features[:, :-1], actions[:, :-1])
        value = q_values(self.critics, latent, action).amin(0) - alpha * log_prob
        actor_loss = descend(self.actor_optimizer, -value.mean())
        descend(self.alpha_optimizer, -self.log_alpha * (log_prob.detach().mean() + TARGET_ENTROPY))

        for new, old in zip(self.critics.parameters(), self.target_critics.parameters(), strict=True):
            old.data.lerp_(new.data, TAU)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "alpha": alpha.item()}


def q_values(critics: nn.ModuleList, latent: Tensor, action: Tensor) -> Tensor:
    return torch.stack([critic(torch.cat([latent, action], dim=-1)) for critic in critics])


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@hvdrl.main_only
def evaluate(agent: Slac, episodes: int) -> float:
    task = PixelPendulum(seed=10_000)
    return sum(reward for _ in range(episodes) for *_, reward in task.episode(agent.act)) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=60, help="each is followed by 100 updates")
    parser.add_argument("--pretraining-steps", type=int, default=1000, help="of the latent model alone")
    parser.add_argument("--evaluation-episodes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    task, agent = PixelPendulum(args.seed), Slac()
    print(f"untrained return: {evaluate(agent, args.evaluation_episodes):.1f}")

    replay = [step for _ in range(10) for step in task.episode(lambda *_: rng.uniform(-1, 1, 1).astype("f"))]

    def sample(size: int) -> tuple[Tensor, Tensor, Tensor]:
        chosen = [replay[index] for index in rng.integers(len(replay), size=size)]
        images, actions, rewards = (torch.tensor(np.array(c, "f")) for c in zip(*chosen, strict=True))
        return images, actions, rewards[:, None] / 10

    for _ in range(args.pretraining_steps):
        agent.update_model(*sample(MODEL_BATCH))
    for episode in range(1, args.episodes + 1):
        replay += task.episode(lambda images, actions: agent.act(images, actions, explore=True))
        for _ in range(EPISODE_STEPS):
            metrics = {"model_loss": agent.update_model(*sample(MODEL_BATCH))}
            metrics |= agent.update_agent(*sample(AGENT_BATCH))
        metrics["episode_return"] = sum(reward for *_, reward in replay[-EPISODE_STEPS:])
        metrics = hvdrl.mean(metrics)
        hvdrl.log(metrics, step=episode * EPISODE_STEPS)
        print(f"episode {episode}: " + ", ".join(f"{name} {value:.2f}" for name, value in metrics.items()))
    print(f"mean return: {evaluate(agent, args.evaluation_episodes):.1f}")


if __name__ == "__main__":
    main()
