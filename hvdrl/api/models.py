"""The calls that make the ranks' models equal by hand, or check that they are."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hvdrl.base.frames import call_site
from hvdrl.comm import world
from hvdrl.comm.group import Group
from hvdrl.job import open_jobs
from hvdrl.sync import copies, settings
from hvdrl.sync.walk import walk


def broadcast(*things: Any) -> None:
    """Give every rank rank 0's modules, optimizers, tensors and normalisers, or those inside an agent."""
    group, found, pieces = _collect("broadcast", things)
    if group.size > 1:
        difference = _compare(group, "call hvdrl.broadcast()", pieces)
        copies.make_equal(group, pieces, difference)
        if engine := open_jobs.engine():
            engine.replicas.statistics.rebase(found)


def assert_in_sync(*things: Any) -> None:
    """Raise on every rank, naming each tensor that differs. Without arguments, run the replica check."""
    if not things:
        if job := open_jobs.current():
            job.check()
        return
    group, found, pieces = _collect("assert_in_sync", things)
    if group.size > 1:
        for path, thing in found.items():
            if isinstance(thing, Optimizer):
                pieces[f"{path}.param_groups"] = settings.read(thing)
        difference = _compare(group, "call hvdrl.assert_in_sync()", pieces)
        difference.require_same_values(difference.values, f"This was found at {call_site()}.")


def _collect(caller: str, things: tuple[Any, ...]) -> tuple[Group, dict[str, Any], dict[str, Any]]:
    job = open_jobs.current()
    found: dict[str, Any] = {}
    given: set[int] = set()
    for position, thing in enumerate(things):
        label = f"argument {position + 1}"
        roots = [(label + path, leaf) for path, leaf in _leaves(thing)]
        given |= {id(leaf) for _, leaf in roots}
        inside = job.find(roots) if job else walk(roots)
        if not inside:
            raise TypeError(
                f"{call_site()}: {caller}() found no module, optimizer or tensor in its argument {position + 1}, "
                f"a {type(thing).__name__}. Build the agent's networks first, or use hvdrl.gather() for plain values."
            )
        found |= inside
    # An agent's other tensors are its data: replay buffers and the like stay each rank's own.
    found = {
        path: thing
        for path, thing in found.items()
        if id(thing) in given or not isinstance(thing, Tensor) or (thing.requires_grad and thing.is_leaf)
    }
    ordered = sorted(
        found.items(), key=lambda item: isinstance(item[1], Optimizer)
    )  # Modules know the names.
    pieces = copies.unique(pair for path, thing in ordered for pair in copies.pieces(path, thing))
    return world.group(), found, pieces


def _leaves(thing: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What plain containers hold: a state dict, a list of modules, `module.parameters()`."""
    if isinstance(thing, (dict, list, tuple, Iterator)):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from _leaves(item, f"{path}[{key!r}]")
    else:
        yield path, thing


def _compare(group: Group, what: str, pieces: dict[str, Any]) -> copies.Difference:
    difference = copies.compare(group, what, pieces, {}, everyone=True)
    difference.require_same_shapes(difference.shapes + difference.lonely)
    return difference
