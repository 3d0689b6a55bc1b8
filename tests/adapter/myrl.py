"""The library of the manual's adapter."""

import pickle
import random

import torch

__version__ = "2.4"


class Agent:
    def __init__(self, batch_size=6):
        self.batch_size, self.step = batch_size, 0
        self.net = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.1)

    def fit(self, episodes, steps):
        while self.step < steps:
            self.update(self.sample(episodes, self.batch_size))

    def sample(self, episodes, size):
        return torch.stack([random.choice(random.choice(episodes)) for _ in range(size)])

    def update(self, batch):
        self.optimizer.zero_grad()
        loss = self.net(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.step += 1
        return loss.item()

    def save(self, path):
        with open(path, "wb") as file:
            pickle.dump(self, file)
