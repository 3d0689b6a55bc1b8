"""Compares the ranks' copies of named things, and sends the leader's where they differ."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from hvdrl.base.fingerprint import checksum, fingerprint, is_freed
from hvdrl.comm.group import Group
from hvdrl.errors import SyncError
from hvdrl.host import cuda
from hvdrl.sync import normalisers, settings
from hvdrl.sync.holders import data_of

_BATCH_BYTES = 64 << 20
_LISTED = 40


class Print(NamedTuple):
    """What one rank knows of one thing."""

    name: str
    shape: str
    checksum: int


@dataclass
class Difference:
    """Keys that every rank has are compared. The rest are `lonely`."""

    prints: dict[int, dict[str, Print]]
    values: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    lonely: list[str] = field(default_factory=list)

    def name(self, key: str) -> str:
        return next(prints[key].name for prints in self.prints.values() if key in prints)

    def require_same_shapes(self, keys: Iterable[str]) -> None:
        lines = [
            f"{self.name(key)}: "
            + ", ".join(
                f"{p[key].shape if key in p else 'missing'} on rank {r}" for r, p in self.prints.items()
            )
            for key in keys
        ]
        if lines:
            raise SyncError(
                f"The ranks have built different models.\n{_listing(lines)}\n"
                "Their sizes must not depend on a rank's own data or random numbers. Agree on a size with "
                "hvdrl.gather(), or draw it inside `with hvdrl.same_random():`."
            )

    def require_same_values(self, keys: Iterable[str], advice: str) -> None:
        leader, own = next(iter(self.prints.items()))
        lines = [
            f"{self.name(key)}: differs from rank {leader} on rank "
            + ", ".join(str(rank) for rank, prints in self.prints.items() if prints[key][1:] != own[key][1:])
            for key in keys
        ]
        if lines:
            raise SyncError(f"The ranks hold different values.\n{_listing(lines)}\n{advice}")


def pieces(path: str, thing: Any, attributes: bool = False) -> Iterator[tuple[str, Any]]:
    """What is compared and sent for one thing. `attributes` adds a module's unregistered tensors."""
    if isinstance(thing, Optimizer):
        yield from ((f"{path}.params[{n}]", param) for n, param in enumerate(parameters(thing)))
        yield f"{path}.state", thing
    elif isinstance(thing, torch.nn.Module):
        for name, tensor in (*thing.named_parameters(), *thing.named_buffers()):
            yield f"{path}.{name}", tensor
        for prefix, module in thing.named_modules(prefix=path) if attributes else ():
            yield from ((f"{prefix}.{name}", v) for name, v in vars(module).items() if isinstance(v, Tensor))
    else:
        yield path, thing


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Each object once, under its first key, without tensors that hold no values."""
    first: dict[int, tuple[str, Any]] = {}
    for key, thing in pairs:
        if not (isinstance(thing, Tensor) and (torch.nn.parameter.is_lazy(thing) or is_freed(thing))):
            first.setdefault(id(thing), (key, thing))
    return dict(first.values())


def parameters(optimizer: Optimizer) -> list[Tensor]:
    """Those of all its groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def compare(
    group: Group, what: str, things: Mapping[str, Any], names: Mapping[int, str], everyone: bool = False
) -> Difference:
    """A collective. Find the things whose checksums or shapes differ between ranks."""
    own = {key: Print(names.get(id(thing), key), *_measure(thing)) for key, thing in things.items()}
    difference = Difference(group.gather(what, own, everyone))
    for key in dict.fromkeys(key for prints in difference.prints.values() for key in prints):
        found = [prints[key] for prints in difference.prints.values() if key in prints]
        if len(found) < len(difference.prints):
            difference.lonely.append(key)
        elif len({entry.shape for entry in found}) > 1:
            difference.shapes.append(key)
        elif len({entry.checksum for entry in found}) > 1:
            difference.values.append(key)
    return difference


def send(group: Group, things: Mapping[str, Any], keys: list[str]) -> list[tuple[Tensor, float]]:
    """Overwrite those things with the leader's, a bounded number of bytes at a time.

    Returns the tensors that this rank has lost, each with its distance from the leader's, relative to their size.
    """
    keys, lost = list(keys), []
    while keys:
        batch, size = [], 0
        while keys and size < _BATCH_BYTES:
            batch.append(things[keys.pop(0)])
            size += batch[-1].numel() * batch[-1].element_size() if isinstance(batch[-1], Tensor) else 0
        values = group.broadcast("receive rank 0's model", list(map(_export, batch)) if group.leads else None)
        if not group.leads:
            for thing, value in zip(batch, values, strict=True):
                if isinstance(thing, Tensor):
                    lost.append((thing, _distance(thing, value)))
                _overwrite(thing, value)
    return lost


def _distance(own: Tensor, leaders: Tensor) -> float:
    a, b = (
        t.detach().to_dense().cpu().to(torch.promote_types(t.dtype, torch.float32)) for t in (own, leaders)
    )
    return float((a - b).norm() / max(a.norm(), b.norm()))


def _measure(thing: Any) -> tuple[str, int]:
    if isinstance(thing, Tensor):
        return f"{tuple(thing.shape)} {str(thing.dtype).removeprefix('torch.')}", checksum(thing)
    if isinstance(thing, Optimizer):
        state = tree_map_only(Tensor, checksum, _state(thing))
        sizes = [len(group["params"]) for group in thing.param_groups]
        return f"{type(thing).__name__} of {sizes} parameters", zlib.crc32(
            repr([*map(fingerprint, state)]).encode()
        )
    if isinstance(thing, list):
        return "settings", settings.digest(thing)
    return "a normaliser", fingerprint(tuple(normalisers.read(thing)))


def _state(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [dict(optimizer.state.get(param, {})) for param in parameters(optimizer)]


def _export(thing: Any) -> Any:
    if isinstance(thing, Tensor):
        return thing.detach().to("cpu", copy=True).as_subclass(Tensor)  # A view would drag its storage along.
    if isinstance(thing, Optimizer):
        return tree_map_only(Tensor, lambda tensor: _Placed(_export(tensor), tensor.is_cpu), _state(thing))
    return normalisers.read(thing)


@dataclass
class _Placed:
    tensor: Tensor
    on_host: bool


def _overwrite(thing: Any, value: Any) -> None:
    if isinstance(thing, Tensor):
        # Through `.data`, so that a graph which holds the tensor can still be back-propagated.
        with torch.inference_mode(thing.is_inference()):
            data_of(thing).copy_(value)
    elif isinstance(thing, Optimizer):
        for param, state in zip(parameters(thing), value, strict=True):
            before = thing.state.pop(param, {})
            if state:
                placed = _place(state, param.device).items()
                thing.state[param] = {name: _into(before.get(name), new) for name, new in placed}
    else:
        normalisers.write(thing, value)


def _into(old: Any, new: Any) -> Any:
    """A tensor keeps its address where it can, since a CUDA graph may hold that."""
    forms = [(t.shape, t.dtype, t.device) for t in (old, new) if isinstance(t, Tensor) and cuda.is_queued(t)]
    if len(forms) < 2 or forms[0] != forms[1] or old.is_sparse or new.is_sparse:
        return new
    _overwrite(old, new)
    return old


def _place(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return tree_map_only(_Placed, lambda sent: sent.tensor if sent.on_host else sent.tensor.to(device), state)


def make_equal(group: Group, things: Mapping[str, Any], difference: Difference) -> list[tuple[Tensor, float]]:
    """`send` whatever differs, and the hyperparameters of the optimizers that all ranks have."""
    lost = send(group, things, difference.values)
    shared = [key for key in next(iter(difference.prints.values())) if key not in difference.lonely]
    for key in shared:
        if isinstance(things[key], Optimizer) and key not in difference.shapes:
            settings.adopt_leaders(group, things[key])
    return lost


def _listing(lines: list[str]) -> str:
    more = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    return "\n".join(f"  {line}" for line in lines[:_LISTED] + more)
