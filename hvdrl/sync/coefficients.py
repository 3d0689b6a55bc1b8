"""The plain numbers by which a loss is multiplied or divided, read from its graph, and the floats behind them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from hvdrl.base.frames import call_site
from hvdrl.host import cuda
from hvdrl.sync import slots
from hvdrl.sync.slots import Kind, Slot

_NODES, _SITES, _KEPT = 64, 256, 128
_SCALING = ("MulBackward", "DivBackward")


class Coefficients:
    """Each is known by the line of its backward pass and its place in the graph, counted from the loss."""

    def __init__(self) -> None:
        self._latest: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}
        self._history: dict[str, deque[tuple[Tensor, dict[str, Tensor]]]] = defaultdict(
            partial(deque, maxlen=_KEPT)
        )

    def note(self, loss: Any) -> None:
        """Before a backward pass, which frees what the graph has saved."""
        if isinstance(loss, Tensor) and not cuda.is_capturing(loss.device) and len(self._latest) < _SITES:
            site = call_site(short=True)
            for place, factor in enumerate(_factors(loss)):
                key = f"coefficient {place + 1} of the loss at {site}"
                self._latest[key] = self._seen[key] = factor.detach().clone()

    def slots(self) -> Iterator[tuple[str, Slot]]:
        for key in self._latest:
            yield key, Slot(Kind.COEFFICIENT, (id(self), key), partial(self._latest.get, key))

    def pair(self, keys: list[str], floats: Mapping[str, Slot]) -> None:
        """Record those of these that this step has used, with what the floats hold now."""
        seen, self._seen = self._seen, {}
        if keys := [key for key in keys if key in seen]:
            held = {key: slot.get() for key, slot in floats.items() if slot.form()}
            now = {
                key: slots.as_tensor(value).clone() for key, value in held.items() if slots.size(value) == 1
            }
            for key in keys:
                self._history[key].append((seen[key], now))

    def sources(self, key: str) -> list[str]:
        """The floats that have moved as this coefficient has, in the same step or in the one before."""
        history = self._history[key]
        own = np.array([float(value) for value, _ in history])
        series = {
            name: np.array([float(now[name]) for _, now in history])
            for name in (history[-1][1] if history else ())
            if all(name in now for _, now in history)
        }
        return [name for name, held in series.items() if _follows(own, held) or _follows(own[1:], held[:-1])]

    def forget(self, key: str) -> None:
        self._history.pop(key, None)


def _factors(loss: Tensor) -> Iterator[Tensor]:
    queue = deque([loss.grad_fn])
    seen: set[object] = set()
    while queue and len(seen) < _NODES:
        node: Any = queue.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        inputs = [source for source, _ in node.next_functions]
        queue.extend(inputs)
        if node.name().startswith(_SCALING):
            for name, source in zip(("self", "other"), inputs, strict=False):
                if source is None and (factor := _saved(node, name)) is not None and factor.numel() == 1:
                    yield factor


def _saved(node: Any, name: str) -> Tensor | None:
    """One that a hook has packed is left alone: unpacking it could run a checkpointed forward pass."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    try:
        found = getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # It is freed or modified, which the backward pass itself is about to say.
        return None
    return found if isinstance(found, Tensor) and not found.is_complex() else None


def _follows(own: np.ndarray, held: np.ndarray) -> bool:
    moves = np.diff([own, held])
    if moves.shape[1] < 4 or not np.isfinite(moves).all() or not moves.any(1).all():
        return False
    if np.allclose(np.abs(own), np.abs(held), rtol=1e-6, atol=0):
        return True
    return bool((moves.std(1) > 1e-6 * np.abs(moves).max(1)).all() and abs(np.corrcoef(moves)[0, 1]) > 0.97)
