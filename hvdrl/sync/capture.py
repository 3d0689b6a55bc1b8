"""What hvdrl knows of a CUDA graph: the sums and the steps that each replay repeats."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdrl.host import cuda
from hvdrl.sync.buffer import Buffer


@dataclass(eq=False)
class Capture:
    """It lives as long as its graph, and keeps alive the memory that the graph writes to."""

    name: str = ""
    sums: list[str] = field(default_factory=list)
    wires: list[Tensor] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    """One entry for each step."""
    _clock: Tensor | None = None

    def step(self, device: torch.device) -> Tensor:
        """The number of the step that is being captured, as each replay will compute it."""
        if self._clock is None:
            with cuda.outside_capture(device):
                self._clock = torch.zeros((), dtype=torch.int64, device=device)
        return self._clock + (len(self.optimizers) + 1)

    def set_clock(self, steps: int) -> None:
        """Before a replay, to the number of steps taken."""
        if self._clock is not None:
            self._clock.fill_(steps)
