"""Says when something that no optimizer trains has been set to rank 0's, and the script has not changed it since."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.fingerprint import checksum
from hvdrl.base.messages import log, warn
from hvdrl.comm.group import Group

_ROUNDING = 1e-3


class Description(NamedTuple):
    """Of a tensor: the outermost module that holds it, its name, and whether an optimizer trains that module."""

    module: str
    name: str
    learns: bool


class Overwrites:
    """Each waits for the next check. An optimizer may still come for it, or the script may replace it anyway."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._lost = WeakIdKeyDictionary()
        self._said: set[str] = set()

    def note(self, tensor: Tensor, distance: float) -> None:
        """This rank has lost its values, which were that far from the leader's, relative to their size."""
        if distance > _ROUNDING:
            self._lost[tensor] = _mark(tensor)

    def note_trained(self, ids: set[int]) -> None:
        for tensor in [tensor for tensor in self._lost if id(tensor) in ids]:
            del self._lost[tensor]

    def report(self, describe: Callable[[], Mapping[int, Description]]) -> None:
        """A collective, at a check."""
        lost = [tensor for tensor, mark in self._lost.items() if _mark(tensor) == mark]
        self._lost.clear()
        known = describe() if lost else {}
        own = [known[id(tensor)] for tensor in lost if id(tensor) in known]
        for rank, found in self._group.gather("report what was overwritten", own).items():
            for module, name, learns in found:
                log.debug("check: %s is now rank 0's on rank %d", name, rank)
                if self._said.isdisjoint((module, name)) and self._group.leads:
                    warn(
                        f"No optimizer trains {name}, and rank {rank} held other values in it. All ranks now have "
                        "rank 0's. If each rank is meant to keep its own, pass "
                        f"{'that tensor alone' if learns else 'its module'} to hvdrl.local()."
                    )
                self._said.update((module, name))


def _mark(tensor: Tensor) -> tuple[int, int]:
    """Changes with any write: of other values, or of the same ones, as when a copy is loaded from its source."""
    return checksum(tensor), 0 if tensor.is_inference() else tensor._version
