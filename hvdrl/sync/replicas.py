"""The job's model: everything that must be the same on all ranks, and the check that it is."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.frames import is_installed
from hvdrl.base.messages import warn
from hvdrl.comm.group import Group
from hvdrl.sync import copies, local
from hvdrl.sync.discovery import Discovery
from hvdrl.sync.holders import gradient_of
from hvdrl.sync.overwrites import Description, Overwrites
from hvdrl.sync.statistics import Statistics
from hvdrl.sync.walk import stack_roots, walk

_DRIFT = (
    "Something has changed an optimizer's state from a rank's own data or random numbers. Make that change inside "
    "`with hvdrl.same_random():`, compute it from hvdrl.mean(), or follow it with hvdrl.broadcast(optimizer)."
)


class Replicas:
    """Holds its members weakly, under keys that all ranks share.

    Ranks free objects at different times, so only keys that every rank still has are compared.
    """

    def __init__(self, group: Group, discovery: Discovery | None, statistics: Statistics) -> None:
        self.statistics = statistics
        self.rounds = 0
        """How many times things have been admitted. It is part of their keys."""
        self.differed = False
        """Whether the latest check found anything that differed."""
        self._group = group
        self._discovery = discovery
        self._members: dict[str, Callable[[], Any]] = {}
        self._overwrites = Overwrites(group)
        self._names = WeakIdKeyDictionary()
        self._admitted = WeakIdKeyDictionary()  # Not all of a member: a module can gain parts later.

    def admit(self, what: str, things: Mapping[str, Any], strict: bool = True) -> list[str]:
        """Give all ranks the leader's copy of these things, and of the modules made since the last call.

        Returns the names of parameters that had to be sent. Unless `strict`, ranks need not all have
        the things. What has been admitted is not sent again, since that would hide a drift.
        """
        found = self._discovery.take(self._group, what) if self._discovery else {}
        self.rounds += 1
        self.learn_names({**found, **things}, better=False)
        members = {id(ref()) for ref in self._members.values()}
        # Optimizers first: their parameters are matched by position, whatever holds them.
        labelled = sorted({**found, **things}.items(), key=lambda item: not isinstance(item[1], Optimizer))
        new = {}
        for label, thing in labelled:
            if isinstance(thing, Optimizer) or id(thing) not in members:
                new[f"{self.rounds}:{label}"] = thing
            if id(thing) not in members and isinstance(thing, (Module, Optimizer, Tensor)):
                self._members[f"{self.rounds}:{label}"] = weakref.ref(thing)
                members.add(id(thing))
        pairs = (pair for key, thing in new.items() for pair in copies.pieces(key, thing, attributes=True))
        own = self._own(list(new.values()))
        pieces: dict[str, Any] = {
            key: piece
            for key, piece in copies.unique(pairs).items()
            if isinstance(piece, (Tensor, Optimizer)) and piece not in self._admitted and id(piece) not in own
        }
        difference = copies.compare(self._group, what, pieces, self.names() if pieces else {})
        named = tuple(f"{self.rounds}:{label}" for label in things) if strict else ()
        wrong = [key for key in difference.shapes if isinstance(pieces[key], (Parameter, Optimizer))]
        wrong += [
            key for key in difference.lonely + difference.shapes if key.startswith(named) and key not in wrong
        ]
        if wrong:
            self._explain(pieces, what, wrong)
        lost = copies.make_equal(self._group, pieces, difference)
        own_prints = difference.prints[self._group.rank]
        self._note_lost(
            lost, _copies_among(pieces, own_prints) | _of_libraries(found.values()) if lost else set()
        )
        self._overwrites.note_trained(_trained(new.values()))
        for key, piece in pieces.items():
            if key not in difference.lonely:
                self._admitted[piece] = True
        self._resend_initialised(pieces)
        self.statistics.track(things)
        self.statistics.track_modules(
            pair for label, m in found.items() for pair in m.named_modules(prefix=label)
        )
        sent = [
            key for key in difference.values if isinstance(pieces[key], Tensor) and pieces[key].requires_grad
        ]
        return [difference.name(key) for key in sent]

    def check(self, when: str, changing: set[int], ending: bool) -> None:
        """After a review. Raise if the optimizers' state differs, and make the rest equal unless it is `changing`."""
        skipped = changing | set(map(id, self.trained().values()))
        pieces = {key: piece for key, piece in self._pieces().items() if id(piece) not in skipped}
        difference = copies.compare(self._group, "compare the models", pieces, {})
        if drifted := [
            key for key in difference.values + difference.shapes if isinstance(pieces[key], Optimizer)
        ]:
            named = copies.compare(self._group, "name the differences", pieces, self.names(deep=True))
            named.require_same_values(drifted, f"This was found {when}. {_DRIFT}")
        self._overwrites.report(self._describe)
        lost = copies.send(self._group, pieces, difference.values)
        self.differed = bool(difference.values)
        for tensor, distance in () if ending else lost:
            self._overwrites.note(tensor, distance)

    def trained(self) -> dict[str, Tensor]:
        """The parameters that optimizers train. Noisy layers keep their noise in frozen ones, which are left out."""
        optimizers = {key: thing for key, thing in self._shared() if isinstance(thing, Optimizer)}
        return copies.unique(
            (path, param)
            for key, optimizer in optimizers.items()
            for path, param in copies.pieces(key, optimizer)
            if isinstance(param, Tensor) and (param.requires_grad or gradient_of(param) is not None)
        )

    def take_leaders(self, but: Set[int] = frozenset()) -> None:
        """Replace everything by the leader's, `but` for the tensors with those ids."""
        pieces = {key: piece for key, piece in self._pieces().items() if id(piece) not in but}
        copies.make_equal(self._group, pieces, copies.compare(self._group, "share one model", pieces, {}))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """The model's, inner ones too."""
        for key, member in self._alive():
            inner = member.named_modules(prefix=key) if isinstance(member, Module) else ()
            yield from (pair for pair in inner if not self._is_local(pair[1]))

    def learn_names(self, things: Mapping[str, Any], better: bool) -> None:
        """Name each piece after what holds it. A module's name for a parameter beats an optimizer's."""
        seen = set()
        for label, thing in sorted(things.items(), key=lambda item: not isinstance(item[1], Module)):
            for path, piece in copies.pieces(label, thing, attributes=True):
                weak = isinstance(thing, Optimizer) or not better
                if (
                    not isinstance(piece, (Tensor, Optimizer))
                    or id(piece) in seen
                    or (weak and piece in self._names)
                ):
                    continue
                if not isinstance(thing, Optimizer):
                    seen.add(id(piece))
                inside = path.removeprefix(f"{label}.")
                self._names[piece] = path if better or " from " not in label else f"{inside} of the {label}"

    def names(self, deep: bool = False) -> dict[int, str]:
        """By `id`. `deep` first looks for the names that the user's variables give."""
        if deep:
            self.learn_names(walk(stack_roots()), better=True)
        return {id(piece): name for piece, name in self._names.items()}

    def name(self, tensor: Tensor | None) -> str:
        return self.names(deep=True).get(id(tensor), "a tensor")

    def _is_local(self, module: Module) -> bool:
        return self._discovery is not None and self._discovery.is_local(module)

    def _own(self, members: list[Any]) -> set[int]:
        """What the script or an adapter keeps to each rank, unless an optimizer among these trains it."""
        modules = (inner for member in members if isinstance(member, Module) for inner in member.modules())
        held = (
            value
            for module in filter(self._is_local, modules)
            for value in (*module._buffers.values(), *vars(module).values())
        )
        own = local.ids() | {id(value) for value in held if isinstance(value, Tensor)}
        return own and own - _trained(members)

    def _alive(self) -> Iterator[tuple[str, Any]]:
        for key, ref in list(self._members.items()):
            if (thing := ref()) is None:
                del self._members[key]
            else:
                yield key, thing

    def _shared(self) -> Iterator[tuple[str, Any]]:
        return (
            pair
            for pair in self._alive()
            if not (isinstance(pair[1], Optimizer) and local.trains_alone(pair[1]))
        )

    def _pieces(self) -> dict[str, Any]:
        """Optimizers come first: a parameter's key must not depend on whether its module is still alive."""
        members = sorted(self._shared(), key=lambda member: not isinstance(member[1], Optimizer))
        own = self._own([thing for _, thing in members])
        pairs = (pair for key, thing in members for pair in copies.pieces(key, thing))
        return copies.unique(pair for pair in pairs if id(pair[1]) not in own)

    def _note_lost(self, lost: list[tuple[Tensor, float]], expected: set[int]) -> None:
        for tensor, distance in lost:
            if id(tensor) not in expected:
                self._overwrites.note(tensor, distance)

    def _describe(self) -> dict[int, Description]:
        """Of each piece, by `id`."""
        names, trained = self.names(deep=True), set(map(id, self.trained().values()))
        found: dict[int, Description] = {}
        for key, member in self._alive():
            own = {id(piece): path for path, piece in copies.pieces(key, member, attributes=True)}
            learns = not trained.isdisjoint(own)
            found |= {ident: Description(key, names.get(ident, path), learns) for ident, path in own.items()}
        return found

    def _explain(self, pieces: Mapping[str, Any], what: str, keys: list[str]) -> None:
        copies.compare(self._group, what, pieces, self.names(deep=True)).require_same_shapes(keys)

    def _resend_initialised(self, just_sent: Mapping[str, Any]) -> None:
        """Send members that every rank has filled with its own random numbers, such as a reset layer."""
        if self._discovery is None:
            return
        initialised = self._discovery.take_initialised()
        fresh = set(map(id, just_sent.values()))
        pieces = {
            key: piece
            for key, piece in self._pieces().items()
            if isinstance(piece, Tensor) and id(piece) not in fresh and initialised(piece)
        }
        difference = copies.compare(
            self._group, "compare reset layers", pieces, self.names() if pieces else {}
        )
        copies.send(self._group, pieces, difference.values)
        if difference.values and self._group.leads:
            warn(
                f"{difference.name(difference.values[0])} was initialised after its optimizer was built, from "
                "each rank's own random numbers. All ranks now have rank 0's values, but may have computed one "
                "gradient without them. To avoid that, initialise inside `with hvdrl.same_random():`."
            )


def _trained(things: Iterable[Any]) -> set[int]:
    return {
        id(param) for thing in things if isinstance(thing, Optimizer) for param in copies.parameters(thing)
    }


def _copies_among(pieces: Mapping[str, Any], prints: Mapping[str, copies.Print]) -> set[int]:
    """Those that equalled another, as a target network's do."""
    counts = Counter(entry.checksum for entry in prints.values())
    return {id(pieces[key]) for key, entry in prints.items() if counts[entry.checksum] > 1}


def _of_libraries(modules: Iterable[Module]) -> set[int]:
    """The tensors of an RL library's own kinds of modules. It may build some that it fills only later."""
    homes = ((module, sys.modules.get(type(module).__module__)) for module in modules)
    return {
        id(tensor)
        for module, home in homes
        if is_installed(getattr(home, "__file__", None)) and not type(module).__module__.startswith("torch.")
        for _, tensor in copies.pieces("", module, attributes=True)
    }
