"""`evaluate`: the same episodes, and so the same numbers, on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hvdrl.api.collectives import spread
from hvdrl.data import streams
from hvdrl.job import open_jobs

FIRST_SEED = 1_000_000  # Far from the seeds that scripts train with.


class Evaluation(NamedTuple):
    """Each episode's return and length, in the order of their seeds."""

    returns: np.ndarray
    lengths: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())


def evaluate(
    policy: Callable[[Any], Any],
    make_env: Callable[[], Any] | str,
    episodes: int = 10,
    seed: int = FIRST_SEED,
) -> Evaluation:
    """Play episodes with the seeds `seed`, `seed + 1` ..., each rank its share. Every rank gets all the results.

    `policy` takes an observation and gives an action. A module gets and gives tensors, in evaluation mode. If it has a
    `reset()`, that is called before each episode. `make_env` is a function, or the name of a Gymnasium environment.
    """
    if not callable(policy):
        raise TypeError(
            f"evaluate() takes a function from an observation to an action, not a {type(policy).__name__}. For "
            "Stable-Baselines3 that is `lambda o: model.predict(o, deterministic=True)[0]`, and for d3rlpy "
            "`lambda o: algo.predict(o[None])[0]`."
        )
    if isinstance(make_env, str):
        import gymnasium

        make_env = partial(gymnasium.make, make_env)
    if not callable(make_env):
        raise TypeError("evaluate() makes an environment for each episode, so it takes a function or a name.")
    if episodes < 1 or episodes != int(episodes) or seed < 0:
        raise ValueError(
            f"evaluate() takes 1 or more episodes and a seed of 0 or more, not {episodes} and {seed}."
        )
    if (job := open_jobs.current()) and job.state.distributed:
        job.check()  # Normalisers may have taken samples since the last step.
    played = spread(partial(_play, policy, make_env), range(seed, seed + int(episodes)))
    return Evaluation(*map(np.array, zip(*played, strict=True)))


def _play(policy: Any, make_env: Callable[[], Any], seed: int) -> tuple[float, int]:
    with streams.seeded(seed), _acting(policy) as act:
        env = make_env()
        try:
            env.action_space.seed(seed)
            observation, total, length, ended = env.reset(seed=seed)[0], 0.0, 0, False
            getattr(policy, "reset", int)()
            while not ended:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total, length, ended = total + float(reward), length + 1, terminated or truncated
        finally:
            env.close()
    return total, length


@contextmanager
def _acting(policy: Any) -> Iterator[Callable[[Any], Any]]:
    """On one thread, since a rank's share of the cores would change the rounding."""
    modules = list(policy.modules()) if isinstance(policy, torch.nn.Module) else []
    modes, threads = [module.training for module in modules], torch.get_num_threads()
    weight = next(policy.parameters(), torch.empty(0)) if modules else None

    def as_tensor(array: Any) -> torch.Tensor:
        assert weight is not None
        tensor = torch.as_tensor(array, device=weight.device)
        return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

    def act(observation: Any) -> Any:
        given = (
            tree_map_only((np.ndarray, np.generic, int), as_tensor, observation) if modules else observation
        )
        return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().numpy()[()], policy(given))

    torch.set_num_threads(1)
    for module in modules:
        module.training = False
    try:
        with torch.no_grad():
            yield act
    finally:
        torch.set_num_threads(threads)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
