"""What a script has said about its checkpoints, and what its libraries' adapters have."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdrl.resume.replay import Replay


@dataclass
class Declared:
    """It holds for the loops that follow."""

    remembered: dict[str, Any] = field(default_factory=dict)
    forgotten: list[Any] = field(default_factory=list)
    replays: dict[type, Callable[[Any], Replay]] = field(default_factory=dict)
    """By the class of a library's buffer."""

    def copy(self) -> "Declared":
        return Declared(dict(self.remembered), list(self.forgotten))


outside_jobs = Declared()
