"""Finds what a loop has changed in its baseline, and encodes that."""

import operator
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hvdrl.resume import baseline, blocks, codes, kinds
from hvdrl.resume.baseline import MISSING, Baseline, Node, shown
from hvdrl.resume.encoder import Encoder, Unsavable, describe, is_dense
from hvdrl.resume.kinds import Kind
from hvdrl.resume.variables import Variables

ATTRIBUTE, REMOVAL, ITEM, ITEMS, CONTENT, WEIGHTS, STATE = "arilcws"
"""The kinds of changes, which are part of the format."""

_LOADED = time.monotonic() - 3600
_gradient = vars(torch._C.TensorBase)["grad"].__get__  # Past the property with which a job watches gradients.


class Problem(NamedTuple):
    """State that a checkpoint cannot hold."""

    place: str
    kind: str
    name: str
    """Of the variable or attribute that holds it."""


class Changes:
    """Building one compares all of the baseline with what it holds now."""

    def __init__(self, base: Baseline, wanted: blocks.Wanted | None, dry: bool = False) -> None:
        """The last two are as for an `Encoder`."""
        self.problems: list[Problem] = []
        """Those that the script has to solve."""
        self.lost: dict[int, Node] = {}
        """The environments whose state cannot be taken."""
        self._base = base
        self._paths: dict[int, int] = {}
        self._replaced: set[int] = set()
        self._encoder = Encoder(wanted, self.known, dry)
        self._found: list[Any] = []
        nodes = list(base.nodes.values())
        for node in (node for node in nodes if node.kind in (Kind.OPAQUE, Kind.GENERATOR, Kind.HANDLE)):
            self._judge_closed(node)
        for node in nodes:
            if own := list(self._of(node)):
                self._found.append((self.known(node.thing), type(node.thing).__name__, own))

    def known(self, thing: Any) -> Any:
        """The code of an object of the baseline, or None."""
        if id(thing) not in self._base.nodes or id(thing) in self._replaced:
            return None
        return codes.KNOWN, self._paths.setdefault(id(thing), len(self._paths))

    def code(self, value: Any) -> Any:
        return self._encoder.code(value)

    def as_stored(self) -> dict[str, Any]:
        lost = [self.known(node.thing) for node in self.lost.values()]
        paths = [self._base.nodes[key].path() for key in self._paths]
        return {"paths": paths, "records": self._encoder.records, "changes": self._found, "lost": lost}

    def _judge_closed(self, node: Node) -> None:
        """Compiled state cannot be put back in place, so whatever holds the object gets another."""
        if node.access:
            return
        if node.kind is Kind.HANDLE:
            if kinds.talks(type(node.thing)):
                self._trouble(node, (), node.thing, only_in_environment=True)
        elif node.mark is None:
            if node.kind is Kind.OPAQUE:
                self._trouble(node, (), node.thing)
        elif baseline.mark_of(node) not in (None, node.mark):
            if (
                node.kind is Kind.OPAQUE
                and len(node.steps) == 1
                and node.parent
                and node.parent.kind is Kind.OBJECT
            ):
                self._replaced.add(id(node.thing))
            else:
                self._trouble(node, (), node.thing)

    def _of(self, node: Node) -> Iterator[Any]:
        if node.access:
            if not self._encoder.dry and (node.access.always or baseline.mark_of(node) != node.mark):
                yield STATE, self._encoder.code(node.access.read(node.thing))
        elif node.kind is Kind.TENSOR:
            yield from self._of_tensor(node)
        elif node.kind is Kind.ARRAY and node.items is None:
            if node.mark and not self._encoder.dry and (now := baseline.mark_of(node)) != node.mark:
                yield CONTENT, now[0], self._encoder.content(node.thing, now[1])
        elif node.kind in (Kind.OBJECT, Kind.ARRAY):
            yield from self._of_attributes(node)
            yield from self._of_items(node)

    def _of_tensor(self, node: Node) -> Iterator[Any]:
        """A module's are saved even if they are frozen, since another launch may have drawn others."""
        tensor = node.thing
        if not is_dense(tensor):
            if baseline.mark_of(node) != node.mark:
                self._trouble(node, (), tensor)
        elif node.mark and not self._encoder.dry and (now := baseline.mark_of(node)):
            is_model = tensor.requires_grad or _is_in_a_module(node)
            if (changed := now != node.mark) or is_model:
                before = node.mark[0] if isinstance(node.mark, tuple) else None
                own = describe(tensor), self._encoder.content(tensor, now[1]), tensor.requires_grad
                gradient = self._encoder.code(_gradient(tensor)) if tensor.is_leaf else None
                yield WEIGHTS, before, changed, is_model, *own, gradient

    def _of_attributes(self, node: Node) -> Iterator[Any]:
        now = baseline.attributes_of(node)
        for name, value in now.items():
            yield from self._of_place(node, name, node.attrs.get(name, MISSING), value, MISSING)
        if not isinstance(node.thing, (Variables, type)):
            gone = (name for name, old in node.attrs.items() if name not in now and not self._is_handle(old))
            yield from ((REMOVAL, name) for name in gone)

    def _of_items(self, node: Node) -> Iterator[Any]:
        before, now = node.items, baseline.items_of(node)
        if before is None:
            return
        if isinstance(before, dict):
            if len(now) < len(before) or not all(map(operator.is_, before, now)):
                yield ITEMS, []
                before = {}
            for key, value in now.items():
                old, step = before.get(key, MISSING), (key if type(key) in (str, int) else "…",)
                yield from self._of_place(node, step, old, value, key)
        elif len(now) != len(before) or not all(map(operator.is_, before, now)) or self._holds_replaced(now):
            try:
                yield ITEMS, self._encoder.attempt(now)
            except Unsavable as error:
                if not all(map(self._is_handle, now)):
                    self._trouble(node, (), error.thing)

    def _of_place(self, node: Node, step: Any, old: Any, new: Any, key: Any) -> Iterator[Any]:
        if (new is old or (type(new) is type(old) and type(new) in kinds.PLAIN and new == old)) and (
            id(new) not in self._replaced
        ):
            return
        if (step in self._base.forgotten and type(step) is str) or id(old) in self._base.forgotten:
            return
        if type(new) is type(old) is float and self._is_clock(old, new):
            return
        try:
            head = (ATTRIBUTE, step) if key is MISSING else (ITEM, self._encoder.attempt(key))
            yield *head, self._encoder.attempt(new)
        except Unsavable as error:
            # A variable that the loop has made is made again, or its absence raises a NameError.
            is_temporary = old is MISSING and type(node.thing).__name__ in ("Variables", "cell")
            if kinds.talks(type(error.thing)) or not (is_temporary or self._is_handle(new)):
                self._trouble(node, (step,), error.thing, only_in_environment=self._is_handle(new))

    def _holds_replaced(self, items: list[Any]) -> bool:
        return bool(self._replaced) and not self._replaced.isdisjoint(map(id, items))

    def _is_clock(self, old: float, new: float) -> bool:
        """The monotonic clock has another zero on another host."""
        return max(_LOADED, self._base.began / 2) < old <= self._base.began <= new <= time.monotonic()

    @staticmethod
    def _is_handle(thing: Any) -> bool:
        return kinds.kind_of(type(thing)) is Kind.HANDLE or type(thing).__name__ == "module"

    def _trouble(
        self, node: Node, steps: tuple[Any, ...], thing: Any, only_in_environment: bool = False
    ) -> None:
        """It is the script's if the script's own code holds it. What a library keeps to itself is its cache."""
        lineage = list(node.lineage())
        if any(id(found.thing) in self._base.excused for found in lineage):
            return
        if environments := [found for found in lineage if kinds.is_simulation(found.thing)]:
            self.lost[id(environments[-1].thing)] = environments[-1]
        elif not only_in_environment and not _is_a_librarys(lineage if steps else lineage[1:]):
            own = [found for found in lineage if found.parent and _is_scripts(found.parent)]
            holder = steps if steps and _is_scripts(node) else own[0].steps if own else node.path()
            self.problems.append(Problem(shown((*node.path(), *steps)), type(thing).__name__, str(holder[0])))


def _is_scripts(node: Node) -> bool:
    return isinstance(node.thing, (Variables, type)) or kinds.is_scripts(type(node.thing))


def _is_a_librarys(lineage: list[Node]) -> bool:
    for node in lineage:
        kind = type(node.thing)
        if _is_scripts(node):
            return False
        if not kinds.is_builtin(kind) and not issubclass(kind, Iterator):
            return True
    return False


def _is_in_a_module(node: Node) -> bool:
    return isinstance(node.thing, torch.nn.Parameter) or (
        node.parent is not None and node.parent.steps == ("_buffers",)
    )
