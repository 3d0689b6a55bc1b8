import d3rlpy
import numpy as np


def train():
    d3rlpy.seed(0)
    observations, actions = (
        np.random.randn(200, 3).astype("f"),
        np.random.uniform(-1, 1, (200, 1)).astype("f"),
    )
    dataset = d3rlpy.dataset.MDPDataset(observations, actions, actions[:, 0], np.arange(200) % 20 == 19)
    algo = d3rlpy.algos.CQLConfig(batch_size=8, n_action_samples=2).create()
    algo.fit(dataset, n_steps=6, n_steps_per_epoch=3)
    algo.save("agent.d3")


def load():
    assert d3rlpy.load_learnable("agent.d3").predict(np.zeros((2, 3), "f")).shape == (2, 1)
