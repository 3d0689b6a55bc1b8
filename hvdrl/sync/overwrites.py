"""Says when something that no optimizer trains is set to rank 0's, and had differed by more than drift."""

import re
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.fingerprint import checksum
from hvdrl.base.messages import log, warn
from hvdrl.comm.group import Group

_DRIFT, _LAG = 1e-3, 0.5
_FOLLOWS = re.compile(r"targ|(?<![a-z])(old|ema)(?![a-z])", re.IGNORECASE)
"""Copies of a trained network, which ranks may refresh at different times."""
_NOISE = re.compile(r"(noise|eps)\w*$", re.IGNORECASE)
"""What a noisy layer draws anew at each pass."""


class Overwrites:
    """A new module's values wait for the next check, since an optimizer for it may still come."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._new = WeakIdKeyDictionary()
        self._said: set[str] = set()

    def note_new(self, tensor: Tensor, distance: float) -> None:
        self._new[tensor] = distance, _mark(tensor)

    def note_trained(self, ids: set[int]) -> None:
        for tensor in [tensor for tensor in self._new if id(tensor) in ids]:
            del self._new[tensor]

    def report(
        self, distances: Iterable[tuple[Tensor, float]], describe: Callable[[], Mapping[int, tuple[str, str]]]
    ) -> None:
        """A collective, at a check. `distances` are relative, of the tensors that this rank has just lost.

        `describe` gives each tensor's module and name.
        """
        # A new tensor that has been written to since was about to lose its first values anyway.
        lost = [(tensor, far, True) for tensor, (far, kept) in self._new.items() if _mark(tensor) == kept]
        lost += [(tensor, far, False) for tensor, far in distances]
        lost = [entry for entry in lost if entry[1] > _DRIFT]
        self._new.clear()
        known = describe() if lost else {}
        own: dict[str, str] = {}
        for tensor, distance, new in lost:
            module, name = known.get(id(tensor), ("", ""))
            lags = _FOLLOWS.search(name) and (new or distance < _LAG)
            if name and not lags and not _NOISE.search(name.partition(" of the ")[0]):
                own.setdefault(module, name)
        for rank, found in self._group.gather("report what was overwritten", own).items():
            for module, name in found.items():
                log.debug("check: %s is now rank 0's on rank %d", name, rank)
                if self._said.isdisjoint((module, name)) and self._group.leads:
                    warn(
                        f"No optimizer trains {name}, and rank {rank} held other values in it. All ranks now have "
                        "rank 0's. If each rank is meant to keep its own, pass the module to hvdrl.local()."
                    )
                self._said.update((module, name))


def _mark(tensor: Tensor) -> tuple[int, int]:
    """Changes with any write: of other values, or of the same ones, as when a copy is loaded from its source."""
    return checksum(tensor), 0 if tensor.is_inference() else tensor._version
