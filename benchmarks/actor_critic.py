"""A worker: a plain deterministic actor-critic, 256 x 256, batch 256. Its argument says how ranks average."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import hvdrl
from hvdrl.benchmarks.rounds import Stopwatch

OBSERVATIONS, ACTIONS = 17, 6


def mlp(inputs: int, outputs: int, width: int = 256) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def learner(how: str, network: nn.Module, name: str) -> tuple[nn.Module, Callable[[torch.Tensor], None]]:
    """The module to call, and a function that takes one step down a loss."""
    params = list(network.parameters())
    optimizer: Any = torch.optim.Adam(params, lr=1e-4)
    if how == "ddp":
        network = nn.parallel.DistributedDataParallel(network)
    elif how == "horovod":
        import horovod.torch as hvd

        optimizer = hvd.DistributedOptimizer(optimizer, network.named_parameters(name))
    elif how == "mpi4py":
        from mpi4py import MPI

    def descend(loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward(inputs=params)  # Horovod's hooks fail if the actor's loss reaches the critic's weights.
        for param in params if how == "mpi4py" else ():
            assert param.grad is not None
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, param.grad.numpy())
            param.grad /= MPI.COMM_WORLD.size
        optimizer.step()

    return network, descend


def main(how: str) -> None:
    if how == "ddp":
        torch.distributed.init_process_group("gloo")
    elif how == "horovod":
        import horovod.torch as hvd

        hvd.init()
    data = torch.randn(100_000, OBSERVATIONS + ACTIONS + 1)
    bare_critic = mlp(OBSERVATIONS + ACTIONS, 1)
    actor, step_actor = learner(how, mlp(OBSERVATIONS, ACTIONS), "actor")
    critic, step_critic = learner(how, bare_critic, "critic")
    stopwatch = Stopwatch()
    while True:
        batch = data[torch.randint(len(data), (256,))]
        stopwatch.sampled()
        step_critic((critic(batch[:, :-1]) - batch[:, -1:]).square().mean())
        observations = batch[:, :OBSERVATIONS]
        step_actor(-bare_critic(torch.cat([observations, actor(observations).tanh()], dim=1)).mean())
        if not stopwatch.stepped():
            break
    if how == "ddp":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    (hvdrl.distribute(main) if sys.argv[1] == "hvdrl" else main)(sys.argv[1])
