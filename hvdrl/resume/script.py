"""One loop's view of the script's objects: it finds what has changed, and puts that back."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from hvdrl.errors import CheckpointError
from hvdrl.host.workers import Workers
from hvdrl.resume import blocks, codes, in_workers, kinds, settings
from hvdrl.resume.baseline import Baseline, shown
from hvdrl.resume.changes import Changes, Problem
from hvdrl.resume.decoder import Decoder, Gone, Source
from hvdrl.resume.encoder import Encoder, Unsavable
from hvdrl.resume.kinds import Kind
from hvdrl.resume.restoring import Restoring

Notes = Mapping[str, list[tuple[Any, Any]]]
"""By topic: some of the script's objects, each with plain data."""


class Script:
    """Its baseline is that of this process. Each worker of a vector environment keeps one of its own."""

    def __init__(self, base: Baseline, workers: Workers) -> None:
        self.base = base
        self._workers = workers
        self._pids: dict[int, list[int] | None] = {}
        self._optimizers: dict[str, Optimizer] = {}
        for key, node in base.nodes.items():
            if workers.has_them(node.thing) and node.kind is not Kind.HANDLE:
                self._pids[key] = workers.run(node.thing, in_workers.begin)
                base.excused.add(key)
            elif issubclass(type(node.thing), Optimizer) and node.kind is Kind.OBJECT:
                self._optimizers[shown(node.path())] = node.thing

    def settings(self) -> dict[str, Any]:
        """Of the optimizers."""
        return dict(
            pair for each in self._optimizers.items() for pair in settings.of_optimizer(*each).items()
        )

    def rehearse(self) -> None:
        """Raise if there is state that cannot be saved."""
        _require_none(Changes(self.base, None, dry=True).problems)

    def read(self, wanted: blocks.Wanted, notes: Notes) -> dict[str, Any]:
        """The `notes` on objects that the loop has made are left out."""
        found, workers = Changes(self.base, wanted), []
        _require_none(found.problems)
        for key, pids in self._pids.items():
            node = self.base.nodes[key]
            states = self._workers.run(node.thing, in_workers.read) if pids else None
            workers.append((found.known(node.thing), [state for state, _ in states or ()]))
            if not (states and all(is_whole for _, is_whole in states)):
                outermost = [each for each in node.lineage() if kinds.is_simulation(each.thing)] or [node]
                found.lost[id(outermost[-1].thing)] = outermost[-1]
        noted = {
            name: [found.code(pair) for pair in own if found.known(pair[0])] for name, own in notes.items()
        }
        return {"workers": workers, "notes": noted} | found.as_stored()

    def write(
        self, restoring: Restoring, stored: Mapping[str, Any], source: Source, fork_as: int | None
    ) -> list[Any]:
        """`fork_as` is this rank, if the state is another's. Returns the environments that could not be saved."""
        restoring.apply()
        lost = restoring.lost()
        for code, states in stored["workers"]:
            for envs in restoring.things([code]):
                pids = self._pids.get(id(envs)) or []
                if len(pids) != len(states):
                    lost.append(envs)
                    continue
                write = partial(
                    in_workers.write, dict(zip(pids, states, strict=True)), source.path, source.trusted
                )
                for error in filter(None, self._workers.run(envs, partial(write, fork_as)) or ()):
                    raise error
        if fork_as is not None:
            restoring.fork(fork_as)
        for optimizer in filter(_is_on_other_devices, self._optimizers.values()):
            optimizer.load_state_dict(optimizer.state_dict())
        return lost

    def detach(self, name: str, state: Any, wanted: blocks.Wanted | None) -> tuple[Any, list[Any]]:
        """A state by value, with no reference to what the script holds but its code. Without `wanted`, only a trial."""

        def known(thing: Any) -> Any:
            node = self.base.nodes.get(id(thing))
            is_code = isinstance(thing, type) or kinds.kind_of(type(thing)) in (Kind.FIXED, Kind.HANDLE)
            return (codes.KNOWN, node.path()) if node and is_code else None

        encoder = Encoder(wanted, known, dry=wanted is None)
        try:
            return encoder.attempt(state), encoder.records
        except Unsavable as error:
            raise CheckpointError(
                f"A checkpoint cannot hold the {error} in the state of {name}. Have its state_dict() give numbers, "
                "text, arrays, tensors and plain containers of them."
            ) from None


def attach(stored: tuple[Any, list[Any]], source: Source, base: Baseline | None) -> Any:
    """The state that `Script.detach` was given."""

    def known(path: Any) -> Any:
        if base is None:
            raise Gone(shown(path))
        return base.find(path).thing

    try:
        return Decoder(stored[1], source, known).value(stored[0])
    except Gone as gone:
        raise CheckpointError(
            f"The checkpoint {source.path} needs {gone}, which the script no longer has."
        ) from None


def _require_none(problems: list[Problem]) -> None:
    if problems:
        raise CheckpointError("\n".join(dict.fromkeys(_advice(problems))))


def _advice(problems: list[Problem]) -> Iterator[str]:
    for place, kind, name in problems[:10]:
        yield (
            f"A checkpoint cannot hold the {kind} at {place}. If a resumed launch can do without its state, write "
            f"hvdrl.forget({name!r}) before the loop."
        )
    yield (
        "Otherwise, take a loader's batches from hvdrl.cycle(loader), and give any other object state_dict() and "
        "load_state_dict() methods and pass it to hvdrl.remember()."
    )


def _is_on_other_devices(optimizer: Optimizer) -> bool:
    """As after a checkpoint that was written on a CPU."""
    return any(
        isinstance(value, torch.Tensor) and value.ndim and value.device != param.device
        for param, state in optimizer.state.items()
        if isinstance(param, torch.Tensor) and isinstance(state, dict)
        for value in state.values()
    )
