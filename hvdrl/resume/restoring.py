"""Makes the changes that a checkpoint holds to this launch's baseline."""

import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from hvdrl.data import streams
from hvdrl.resume import changes, kinds
from hvdrl.resume.baseline import Baseline, Node, shown
from hvdrl.resume.decoder import Decoder, Gone, Source, empty_tensor, set_attribute
from hvdrl.resume.encoder import describe
from hvdrl.resume.variables import Variables


class Restoring:
    """One rank's changes, as `Changes.as_stored` gave them."""

    def __init__(self, base: Baseline, stored: Mapping[str, Any], source: Source) -> None:
        self.gone: list[str] = []
        """What the loop had changed, and the script no longer has."""
        self._base, self._stored = base, stored
        self._decoder = Decoder(stored["records"], source, lambda place: self._node(place).thing)
        self._nodes: dict[int, Node] = {}
        self._streams: list[Any] = []

    def misfits(self) -> Iterator[str]:
        """A line for each changed array or tensor that has another shape here, and for missing weights."""
        for path, node, found in self._each():
            for change in found:
                if change[0] == changes.WEIGHTS and change[2] and (node or change[3]):
                    there, here = change[1], node and node.mark and node.mark[0]
                elif change[0] == changes.CONTENT and node:
                    there, here = change[1], describe(node.thing)
                else:
                    continue
                if there != here and not (node and (there is None or node.mark == "lazy")):
                    yield f"{shown(path)}: {_shape(there, here)} there, {_shape(here, there)} here"

    def apply(self) -> None:
        for path, node, found in self._each():
            for change in found:
                try:
                    if node is None:
                        raise Gone(shown(path))
                    self._make(node, change)
                except Gone as gone:
                    if change[0] != changes.WEIGHTS or change[2]:
                        self.gone.append(str(gone))

    def fork(self, rank: int) -> None:
        """Give the generators that it has set numbers of their own, on a rank that has taken another's state."""
        for stream in {
            id(own := streams.of(s)): own for s in [*self._streams, *self._decoder.streams]
        }.values():
            streams.fork(stream, rank)

    def things(self, stored: list[Any]) -> list[Any]:
        """Those that are still there, of the objects with these codes."""
        found = []
        for code in stored:
            with suppress(Gone):
                found.append(self._decoder.value(code))
        return found

    def lost(self) -> list[Any]:
        """The environments whose state could not be taken."""
        return self.things(self._stored["lost"])

    def queues(self) -> dict[int, tuple[deque[Any], list[Any]]]:
        """By `id`, each changed deque, with the items that it had."""
        return {
            id(node.thing): (node.thing, self._decoder.value(change[1]))
            for _, node, found in self._each()
            for change in found
            if node and isinstance(node.thing, deque) and change[0] == changes.ITEMS
        }

    def _node(self, place: int) -> Node:
        if place not in self._nodes:
            self._nodes[place] = self._base.find(self._stored["paths"][place])
        return self._nodes[place]

    def _each(self) -> Iterator[tuple[Any, Node | None, list[Any]]]:
        for (_, place), name, found in self._stored["changes"]:
            node = None
            with suppress(Gone):
                node = self._node(place)
            fits = node and (type(node.thing).__name__ == name or _may_change_class(node.thing))
            yield self._stored["paths"][place], node if fits else None, found

    def _make(self, node: Node, change: tuple[Any, ...]) -> None:
        thing, value = node.thing, self._decoder.attempt
        base = kinds.container_of(type(thing))
        if node.kind is kinds.Kind.HANDLE and not node.access:  # The script has come to leave it out.
            return
        match change:
            case changes.ATTRIBUTE, name, code:
                _set(thing, name, value(code))
            case changes.REMOVAL, name:
                with suppress(AttributeError):
                    object.__delattr__(thing, name)
            case changes.ITEM, key, code:
                base.__setitem__(thing, value(key), value(code))
            case changes.ITEMS, code if isinstance(thing, np.ndarray):
                for place, item in zip(np.ndindex(thing.shape), value(code), strict=False):
                    thing[place] = item
            case changes.ITEMS, code:
                items = value(code)
                base.clear(thing)
                if items:
                    (base.update if base is set else base.extend)(thing, items)
            case changes.CONTENT, _, content:
                self._decoder.fill(thing, content)
            case changes.WEIGHTS, before, changed, _, form, content, trained, gradient:
                if changed or node.mark == "lazy" or (node.mark and node.mark[0] == before):
                    self._set_tensor(thing, form, content, trained, value(gradient))
            case changes.STATE, code if node.access:
                node.access.write(thing, value(code))
                self._streams += [thing] * (node.kind is kinds.Kind.STREAM)

    def _set_tensor(self, tensor: Any, form: Any, content: Any, trained: bool, gradient: Any) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            tensor.materialize(form[1])
        if describe(tensor) != form:
            tensor.data = empty_tensor(*form).to(tensor.device)
        self._decoder.fill(tensor, content)
        if tensor.is_leaf and not tensor.is_inference():
            tensor.requires_grad_(trained)
            tensor.grad = None if gradient is None else gradient.to(tensor.device)


def _set(thing: Any, name: str, value: Any) -> None:
    if isinstance(thing, Variables):
        thing.set(name, value)
    elif isinstance(thing, (type, types.CellType, torch.jit.ScriptModule)) or name == "__class__":
        setattr(thing, name, value)
    else:
        set_attribute(thing, name, value)


def _may_change_class(thing: Any) -> bool:
    """A lazy module does, and so does its parameter."""
    return isinstance(thing, (torch.Tensor, torch.nn.modules.lazy.LazyModuleMixin))


def _shape(form: Any, other: Any) -> str:
    if not form:
        return "missing"
    return str(form[1]) + f" of {form[0]}" * bool(other and other[0] != form[0])
