"""A worker: SAC, 256 x 256, batch 256, with sampling and all three steps in one CUDA graph."""

import copy
import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

import hvdrl
from hvdrl.benchmarks.actor_critic import ACTIONS, OBSERVATIONS, mlp
from hvdrl.benchmarks.launches import own_device
from hvdrl.benchmarks.rounds import Stopwatch


def learner(device: str) -> Callable[[], None]:
    """Returns one update."""
    data = torch.randn(100_000, 2 * OBSERVATIONS + ACTIONS + 1, device=device)
    actor = mlp(OBSERVATIONS, 2 * ACTIONS).to(device)
    critics = nn.ModuleList(mlp(OBSERVATIONS + ACTIONS, 1) for _ in range(2)).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=device, requires_grad=True)
    groups: list[list[Tensor]] = [list(critics.parameters()), list(actor.parameters()), [log_alpha]]
    optimizers = [torch.optim.Adam(group, 3e-4, capturable=log_alpha.is_cuda) for group in groups]

    def act(observations: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(observations).chunk(2, dim=1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        actions = (mean + noise * log_std.exp()).tanh()
        log_prob = -(noise.square() + math.log(2 * math.pi)) / 2 - log_std - (1 + 1e-6 - actions**2).log()
        return actions, log_prob.sum(1, keepdim=True)

    def values(networks: nn.ModuleList, observations: Tensor, actions: Tensor) -> Tensor:
        inputs = torch.cat([observations, actions], dim=1)
        return torch.stack([network(inputs) for network in networks])

    def descend(index: int, loss: Tensor) -> None:
        optimizers[index].zero_grad()
        loss.mean().backward(inputs=groups[index])
        optimizers[index].step()

    def update() -> None:
        batch = data[torch.randint(len(data), (256,), device=device)]
        now, actions, rewards, after = batch.split([OBSERVATIONS, ACTIONS, 1, OBSERVATIONS], dim=1)
        with torch.no_grad():
            alpha, (chosen, log_prob) = log_alpha.exp(), act(after)
            wanted = rewards + 0.99 * (values(targets, after, chosen).amin(0) - alpha * log_prob)
        descend(0, (values(critics, now, actions) - wanted).square())
        chosen, log_prob = act(now)
        descend(1, alpha * log_prob - values(critics, now, chosen).amin(0))
        descend(2, -log_alpha.exp() * (log_prob.detach() - ACTIONS))
        with torch.no_grad():
            torch._foreach_lerp_(list[Tensor](targets.parameters()), groups[0], 0.005)

    return update


def main(how: str) -> None:
    update, graph = learner(own_device(how)), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            update()
    with torch.cuda.graph(graph):
        update()
    stopwatch = Stopwatch()
    while stopwatch.stepped():
        graph.replay()


if __name__ == "__main__":
    (hvdrl.distribute(main) if sys.argv[1] == "hvdrl" else main)(sys.argv[1])
