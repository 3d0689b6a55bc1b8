"""The record of one distributed optimizer."""

import weakref
from dataclasses import dataclass, field

from torch.optim import Optimizer

from hvdrl.sync import settings
from hvdrl.sync.flat import FlatGradients


@dataclass
class Tracked:
    """What the engine keeps for one optimizer."""

    label: str
    ids: list[int]
    gradients: FlatGradients
    foreach: bool
    owner: "weakref.ref[Optimizer]"
    watch: settings.Watch = field(default_factory=settings.Watch)
