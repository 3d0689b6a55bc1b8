"""Notices trained parameters that the script has written itself, with other values on each rank."""

import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.sync import copies
from hvdrl.sync.slots import Kind, Slot

_SMALL = 1 << 16  # Elements. Larger parameters are compared only at a check, or after a write that shows.
_PATIENCE = 3  # Writes between two checks that may turn out to be the same on all ranks, as a clamp is.
_ALIASES = 64
_SOON = 16  # Steps.
_version = torch._C.TensorBase._version.__get__  # type: ignore[attr-defined]


class Writes:
    """Version counters and addresses show most writes at once. One through NumPy shows only in a comparison."""

    def __init__(self, group: Group, state: JobState) -> None:
        self.regular: dict[str, Slot] = {}
        """The parameters that are written so often that they get the leader's values at each step."""
        self.stamps: dict[int, int] = {}
        """Of each parameter, by `id`, as its latest step has left it."""
        self._group = group
        self._state = state
        self._aliases: list[tuple[int, Tensor]] = []
        self._patience = _PATIENCE
        self._found_at: dict[str, int] = {}

    def note_alias(self, param: Tensor, alias: Tensor) -> None:
        """The script has taken its `.data`, which has a version counter of its own."""
        self._aliases.append((id(param), alias))
        if len(self._aliases) > _ALIASES:
            self._read_aliases(keep=_ALIASES // 2)

    def stepped(self, params: Sequence[Any]) -> None:
        if self._patience:
            self._read_aliases()
            self.stamps.update(zip(map(id, params), _stamps(params), strict=True))

    def have_happened(self, params: Sequence[Any]) -> bool:
        """Since the last step of these."""
        if not self._patience:
            return False
        self._read_aliases()
        known = list(map(self.stamps.get, map(id, params)))
        return None not in known and known != _stamps(params)

    def compare(self, trained: Mapping[str, Tensor], shown: bool, at_check: bool) -> list[Tensor]:
        """A collective. Returns the parameters that differ. `shown` says whether a rank has noticed a write."""
        pieces = {key: p for key, p in trained.items() if shown or at_check or p.numel() <= _SMALL}
        difference = copies.compare(self._group, "compare the models", pieces, {})
        difference.require_same_shapes(difference.shapes)
        kept = trained.keys() - set(difference.lonely)
        alive = self._group.gather("compare the models", kept).values() if self.regular else [kept]
        self.regular = {key: slot for key, slot in self.regular.items() if all(key in keys for keys in alive)}
        new, now = [key for key in difference.values if key not in self.regular], self._state.steps
        for key in new:
            if key in self._found_at and (now - self._found_at[key] <= _SOON or not (shown or at_check)):
                log.debug("state: %s is written again and again, and gets rank 0's values at each step", key)
                self.regular[key] = Slot(Kind.REGISTERED, (id(pieces[key]), None), weakref.ref(pieces[key]))
            self._found_at[key] = now
        self._patience = (
            _PATIENCE if at_check else self._patience - (shown and not new and self._patience > 0)
        )
        self._aliases.clear()
        self.stamps.clear()
        self.stepped(list(trained.values()))
        return [pieces[key] for key in new]

    def _read_aliases(self, keep: int = 0) -> None:
        if self._aliases:
            self.stamps.update(
                [(key, -1) for key, alias in self._aliases if alias.is_inference() or alias._version]
            )
            del self._aliases[: len(self._aliases) - keep]

    def sizes(self, written: Sequence[Tensor]) -> Iterator[int]:
        """Of the statistics that may belong with these and the regular ones, as PopArt's do with its outputs."""
        for param in (*written, *(slot.get() for slot in self.regular.values())):
            yield from (1, *param.shape[:1])

    def forget(self) -> None:
        """When ranks meet that have missed some comparisons."""
        self.regular, self._found_at, self._patience = {}, {}, _PATIENCE


def _stamps(params: Sequence[Any]) -> list[int]:
    try:
        return list(map(operator.add, map(_version, params), map(Tensor.data_ptr, params)))
    except (TypeError, ValueError, RuntimeError):  # One is gone, or has no memory yet.
        return [0] * len(params)
