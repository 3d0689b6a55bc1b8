"""What hvdrl adds to an optimizer step, in time and in memory."""

import gc
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import hvdrl
from hvdrl.adapter import Session
from hvdrl.benchmarks import tables
from hvdrl.benchmarks.actor_critic import mlp
from hvdrl.benchmarks.launches import commands, report, result_of

LONG_RUN = 100_000


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    found = result_of(commands("horovodrun", ranks, "overhead"))
    rows = [
        ["hooks per step, the reduction aside: 12 small tensors, µs", tables.spread(found["hooks"][0], 0)],
        ["the same for SAC's two critics, which empty the caches, µs", tables.spread(found["hooks"][1], 0)],
        [
            "a step with a new optimizer, beside 500 stored episodes against none",
            tables.spread(found["stored"], 2),
        ],
        ["a step with BatchNorm's statistics merged, against left apart", tables.spread(found["merged"], 3)],
        ["memory of 64 MB of gradients, against plain PyTorch", f"{found['gradients']:.2f}"],
        [f"growth of the process from step 2,000 to {LONG_RUN:,}, kB", found["growth"] // 1000],
        ["growth of Python's heap over the last 5,000 steps, kB", found["heap"] // 1000],
    ]
    tables.show(f"Overhead, {ranks} ranks", ["", "measured"], rows)


def hook_microseconds(width: int) -> list[float]:
    """torch runs hooks in the order they were added, so ours can bracket hvdrl's."""
    marks: list[float] = []

    def mark(*arguments: object) -> None:
        group = Session.current().group
        marks.append(time.perf_counter() - group.seconds_summing - group.seconds_waiting)

    def bracket() -> None:
        handles.extend([register_optimizer_step_pre_hook(mark), register_optimizer_step_post_hook(mark)])

    @hvdrl.distribute(tracking=False)
    def train() -> None:
        bracket()
        critics = torch.nn.ModuleList([mlp(23, 1, width), mlp(23, 1, width)])
        optimizer = torch.optim.Adam(critics.parameters())
        for _ in range(2000):
            optimizer.zero_grad(set_to_none=False)
            batch = torch.randn(width, 23)
            (critics[0](batch) - critics[1](batch)).square().mean().backward()
            optimizer.step()

    handles: list[torch.utils.hooks.RemovableHandle] = []
    bracket()
    train()
    for handle in handles:
        handle.remove()
    before, ready, stepped, after = np.reshape(marks, (-1, 4)).T
    return (1e6 * (ready - before + after - stepped)).tolist()


@hvdrl.distribute(tracking=False)
def stored_episodes_cost() -> list[float]:
    """hvdrl looks through the script's variables for each new optimizer. The two cases alternate."""
    network = torch.nn.Linear(4, 4)

    def seconds(episodes: list[list[tuple[torch.Tensor, ...]]]) -> float:
        start = time.perf_counter()
        for _ in range(50):
            optimizer = torch.optim.SGD(network.parameters())
            network(torch.randn(4)).square().sum().backward()
            optimizer.step()
        return time.perf_counter() - start

    def stored(count: int) -> list[list[tuple[torch.Tensor, ...]]]:
        return [[(torch.zeros(4), torch.zeros(1)) for _ in range(100)] for _ in range(count)]

    seconds([])
    return [seconds(stored(500)) / seconds([]) for _ in range(9)]


@hvdrl.distribute(tracking=False)
def merging_cost(merges: bool) -> float:
    """The median seconds of a step of a critic like CrossQ's."""
    sizes = [(23, 256), (256, 256), (256, 1)]
    parts = [(torch.nn.BatchNorm1d(a), torch.nn.Linear(a, b), torch.nn.ReLU()) for a, b in sizes]
    critic = torch.nn.Sequential(*[layer for part in parts for layer in part][:-1])
    for buffer in () if merges else critic.buffers():
        hvdrl.local(buffer)
    optimizer, marks = torch.optim.Adam(critic.parameters()), []
    for _ in range(100):
        optimizer.zero_grad()
        (critic(torch.randn(256, 23)) - torch.randn(256, 1)).square().mean().backward()
        optimizer.step()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def gradient_bytes() -> int:
    """Blocks this large go straight back to the system when freed, so the resident size shows them."""
    weight = torch.zeros(16_000_000, requires_grad=True)
    weight.data += 1
    optimizer = torch.optim.SGD([weight])
    before = _resident()
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        (weight.sum() * (1 + hvdrl.rank())).backward()
        optimizer.step()
    return _resident() - before


@hvdrl.distribute
def growth() -> dict[str, int]:
    network = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(network.parameters())
    for step in range(LONG_RUN + 5000):
        if step == 2000:
            early = _resident()
        elif step == LONG_RUN:
            late = _resident()
            tracemalloc.start()
        optimizer.zero_grad()
        network(torch.randn(4)).square().sum().backward()
        optimizer.step()
    gc.collect()
    return {"growth": late - early, "heap": tracemalloc.get_traced_memory()[0]}


def _resident() -> int:
    return psutil.Process().memory_info().rss


if __name__ == "__main__":
    hooks = [hook_microseconds(8), hook_microseconds(256)]
    copies = hvdrl.distribute(gradient_bytes, tracking=False)() / gradient_bytes()
    measured = {"hooks": hooks, "stored": stored_episodes_cost(), "gradients": copies, **growth()}
    measured["merged"] = [merging_cost(True) / merging_cost(False) for _ in range(25)]
    if hvdrl.is_main():
        report(measured)
