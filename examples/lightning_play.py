"""A goal-conditioned policy from play data, shaped like HULC, in a script that asks Lightning for DDP.

One loader has windows of play whose goal is their last state. The other has the few windows that end at a named
place, as HULC's have a sentence. Validation plays the policy, for as long as each task takes.

hvdrl run -np 2 examples/lightning_play.py
"""

import argparse
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import hvdrl

PLACES = np.array([[0.7, 0.7], [-0.7, 0.7], [-0.7, -0.7], [0.7, -0.7]], np.float32)
NEAR, WINDOW, LONGEST_ROLLOUT = 0.25, 12, 60


class Table(gym.Env[np.ndarray, np.ndarray]):
    """A hand that moves over a square. A simulator would render here, on the GPU in `EGL_VISIBLE_DEVICES`."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.hand = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.hand, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.hand = np.clip(self.hand + 0.1 * np.clip(action, -1, 1), -1, 1).astype(np.float32)
        return self.hand, -1.0, False, False, {}


def load_recording(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Stands for reading one file of play: smooth movement with no task in mind."""
    env, moves = Table(), []
    hands, action = [env.reset(seed=number)[0]], np.zeros(2, np.float32)
    for _ in range(200):
        action = np.clip(0.95 * action - 0.1 * hands[-1] + env.np_random.normal(0, 0.25, 2), -1, 1)
        moves.append(action)
        hands.append(env.step(action)[0])
    return np.array(hands, np.float32), np.array(moves, np.float32)


class PlayData(L.LightningDataModule):
    def __init__(self, recordings: int) -> None:
        super().__init__()
        self.recordings = recordings

    def setup(self, stage: str) -> None:
        # Each rank loads its own files, so no copy of the whole dataset has to fit into shared memory.
        own = [load_recording(number) for number in hvdrl.shard(range(self.recordings))]
        starts = torch.cat([torch.as_tensor(hands[:-WINDOW]) for hands, _ in own])
        goals = torch.cat([torch.as_tensor(hands[WINDOW:]) for hands, _ in own])
        actions = torch.cat([torch.as_tensor(moves[: 1 - WINDOW]) for _, moves in own])
        distance, place = torch.cdist(goals, torch.as_tensor(PLACES)).min(1)
        named = distance < NEAR
        self.play = TensorDataset(starts, goals, actions)
        self.named = TensorDataset(starts[named], place[named], actions[named])

    def train_dataloader(self) -> dict[str, DataLoader[Any]]:
        return {
            "vis": DataLoader(self.play, 64, shuffle=True),
            "lang": DataLoader(self.named, 32, shuffle=True),
        }

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(torch.zeros(1)))  # The rollouts need no data.


class PlayPolicy(L.LightningModule):
    def __init__(self, width: int = 64, rollouts: int = 40) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.rollouts = rollouts
        self.goal_encoders = nn.ModuleDict({"vis": nn.Linear(2, 8), "lang": nn.Embedding(len(PLACES), 8)})
        self.decoder = nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, hand: Tensor, goal: Tensor, kind: str) -> Tensor:
        return self.decoder(torch.cat([hand, self.goal_encoders[kind](goal)], -1))

    def training_step(self, batch: dict[str, list[Tensor]]) -> Tensor:
        losses = [
            (self(hand, goal, kind) - action).square().mean() for kind, (hand, goal, action) in batch.items()
        ]
        loss = torch.stack(losses).mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        returns = hvdrl.spread(self.rollout, range(self.rollouts))  # Shared out, and gathered on every rank.
        self.log("return", float(np.mean(returns)), batch_size=1, sync_dist=True)

    def rollout(self, number: int) -> float:
        env, place = Table(), number % len(PLACES)
        hand, goal, total = env.reset(seed=10_000 + number)[0], torch.tensor(place, device=self.device), 0.0
        while np.linalg.norm(hand - PLACES[place]) > NEAR and total > -LONGEST_ROLLOUT:
            action = self(torch.as_tensor(hand, device=self.device), goal, "lang")
            hand, reward, *_ = env.step(action.float().cpu().numpy())
            total += reward
        return total

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--recordings", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    L.seed_everything(args.seed)
    trainer = L.Trainer(
        strategy="ddp",
        devices="auto",
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(monitor="return", mode="max")],
    )
    trainer.fit(PlayPolicy(), datamodule=PlayData(args.recordings))
    print(f"\nmean return: {trainer.callback_metrics['return']:.1f}")


if __name__ == "__main__":
    main()
