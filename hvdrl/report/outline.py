"""The shape of a launch, in words for the start summary and as params for the run."""

import sys
from collections import Counter
from typing import Any

import torch

from hvdrl.base.credentials import shown_command
from hvdrl.comm.world import World
from hvdrl.host import devices, trial
from hvdrl.options import Options


def lines(world: World | None, optimizers: list[torch.optim.Optimizer]) -> dict[str, str]:
    """The first lines of the start summary, by topic."""
    if world is None:
        return {"ranks": "1 (plain PyTorch)"}
    hardware, hosts = world.hardware, _hosts(world)
    gpus = len({entry.gpu for entry in hardware})
    where = f"{gpus} GPU{'s' * (gpus > 1)}" if hardware[0].gpu else "CPUs"
    kinds = Counter(type(optimizer).__name__ for optimizer in optimizers)
    return {
        "ranks": f"{len(hardware)} on {hosts} host{'s' * (hosts > 1)}",
        "devices": f"{where}, {torch.get_num_threads()} torch thread(s) per rank",
        "transport": f"{world.route.name}, {world.route.reason}",
        "optimizers": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
    }


def params(world: World | None, options: Options) -> dict[str, Any]:
    """The options and the launch, under the name `hvdrl`."""
    shape: dict[str, Any] = {"size": len(world.hardware) if world else 1, "command": shown_command(sys.argv)}
    if world:
        shape |= {"hosts": _hosts(world), "device": devices.device(), "transport": world.route.name}
    grid = found.params if (found := trial.current()) else {}
    return {
        "sweep": grid,
        "hvdrl": {name: value for name, value in vars(options).items() if name != "tags"} | shape,
    }


def _hosts(world: World) -> int:
    return len({entry.host for entry in world.hardware})
