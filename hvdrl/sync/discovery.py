"""Notices modules as they are made, and labels them so that ranks can match them."""

import weakref
from collections import Counter
from collections.abc import Callable
from itertools import chain

from torch import Tensor
from torch.nn import Module

from hvdrl.base.frames import call_site
from hvdrl.comm.group import Group
from hvdrl.sync import local


class Discovery:
    """Holds new modules weakly until the ranks next compare what they have made."""

    def __init__(self, is_local: Callable[[Module], bool]) -> None:
        self.is_local = is_local
        self._made: list[tuple[str, weakref.ref[Module]]] = []
        self._per_site: Counter[str] = Counter()
        self._initialised: set[int] = set()

    def note_module(self, module: Module) -> None:
        site = f"{type(module).__name__} from {call_site(short=True)}"
        self._per_site[site] += 1
        self._made.append((f"{site} #{self._per_site[site]}", weakref.ref(module)))

    def note_initialised(self, tensor: Tensor) -> None:
        self._initialised.add(_storage(tensor))

    def has_news(self) -> bool:
        """Whether this rank has made or initialised tensors since `take`."""
        if self._made and not self._roots():
            self._made.clear()  # Only the likes of `nn.MSELoss()`, which many loops make at each step.
            self._per_site.clear()
        return bool(self._made or self._initialised)

    def take(self, group: Group, what: str) -> dict[str, Module]:
        """The new outermost modules that every rank has made. The rest are a rank's own business."""
        own = self._roots()
        self._made.clear()
        self._per_site.clear()
        ranks = group.gather(what, {label: type(module).__name__ for label, module in own.items()}).values()
        leader = next(iter(ranks))
        shared = [label for label in leader if all(label in labels for labels in ranks)]
        found = {label: own.pop(label) for label in shared}
        # Ranks may have made the same networks on different lines.
        rest = [{label: kind for label, kind in labels.items() if label not in found} for labels in ranks]
        if all(list(labels.values()) == list(rest[0].values()) for labels in rest):
            found.update(zip(rest[0], own.values(), strict=True))
        return found

    def take_initialised(self) -> Callable[[Tensor], bool]:
        """Tells whether `torch.nn.init` has filled a tensor with random numbers since the last call."""
        storages, self._initialised = self._initialised, set()
        return lambda tensor: _storage(tensor) in storages

    def _roots(self) -> dict[str, Module]:
        alive = {label: module for label, ref in self._made if (module := ref()) is not None}
        alive = {label: m for label, m in alive.items() if "_modules" in vars(m) and not self.is_local(m)}
        own = local.ids()
        alive = {label: module for label, module in alive.items() if id(module) not in own}
        inner = {id(child) for module in alive.values() for child in module.children()}
        return {
            label: module
            for label, module in alive.items()
            if id(module) not in inner and _has_tensors(module)
        }


def _has_tensors(module: Module) -> bool:
    loose = (
        value for child in module.modules() for value in vars(child).values() if isinstance(value, Tensor)
    )
    return next(chain(module.parameters(), module.buffers(), loose), None) is not None


def _storage(tensor: Tensor) -> int:
    return (
        tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
        if not tensor.is_sparse
        else 0
    )
