"""The calls through which ranks agree on a value. Every rank must make them, in the same order."""

import builtins
import functools
import operator
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hvdrl.base import asked
from hvdrl.base.frames import call_site, package_of
from hvdrl.comm import addition, world
from hvdrl.comm.lockstep import Lockstep
from hvdrl.data import shards
from hvdrl.data.streams import Globals
from hvdrl.errors import SyncError
from hvdrl.job import open_jobs

T = TypeVar("T")
P = ParamSpec("P")


def gather(obj: T) -> list[T]:
    """Every rank's object, in the order of the ranks."""
    return _from_all("gather", obj)


def sum(x: Any) -> Any:
    """The sum over the ranks of a number, an array or a tensor, or of dictionaries and lists of them.

    All ranks get the same bits. The result has the type of `x`, or a wider one if it would not fit.
    """
    return _reduce("sum", x, lambda total, ranks: total)


def mean(x: Any) -> Any:
    """The mean over the ranks, of whatever `sum` takes."""
    return _reduce("mean", x, operator.truediv)


def any(flag: Any) -> bool:
    """Whether the flag is true on any rank."""
    return _with_files(world.group().any("call hvdrl.any()", flag, everyone=True))


def all(flag: Any) -> bool:
    """Whether the flag is true on every rank."""
    return _with_files(world.group().all("call hvdrl.all()", flag, everyone=True))


def barrier() -> None:
    """Wait for all ranks. Afterwards each can read rank 0's files, and those that are another rank's own."""
    world.group().gather("call hvdrl.barrier()", None, everyone=True)
    _settle_files()


def shard(items: Iterable[Any], weight: shards.Weight = None) -> Any:
    """This rank's part of items that all ranks hold: disjoint, complete, and balanced by weight.

    `weight` is a function of an item, or one number per item. An array, a tensor or a torch `Dataset`
    gives one of its kind; anything else gives a list.
    """
    asked.shard |= package_of(sys._getframe(1)) != "hvdrl"
    return _with_files(shards.shard(world.group(), items, weight))


def spread(function: Callable[[Any], T], items: Iterable[Any], weight: shards.Weight = None) -> list[T]:
    """`[function(item) for item in items]`, with each rank doing its share. Every rank gets all the results."""
    asked.shard |= package_of(sys._getframe(1)) != "hvdrl"
    whole = list(items)
    indices = shards.own_indices(world.group(), whole, weight)
    _settle_files()
    with open_jobs.alone():
        own = {index: function(whole[index]) for index in indices}
    results = {index: result for part in _from_all("spread", own) for index, result in part.items()}
    return [results[index] for index in range(len(whole))]


def main_only(function: Callable[P, T]) -> Callable[P, T]:
    """Rank 0 runs the function, with hvdrl suspended. Every rank gets its result or its exception."""

    @functools.wraps(function)
    def on_main(*args: P.args, **kwargs: P.kwargs) -> T:
        group = world.group()
        if group.size == 1:
            return function(*args, **kwargs)
        what = f"run {getattr(function, '__qualname__', type(function).__name__)} on rank 0"
        group.gather(what, None, everyone=True)  # A mismatch should show before the work, not after it.
        _settle_files()
        result: Any = None
        error: Exception | None = None
        with open_jobs.drawing_alike_after():
            if group.rank == 0:
                with open_jobs.alone():
                    try:
                        result = function(*args, **kwargs)
                    except Exception as raised:
                        error = raised
            sent = group.broadcast(what, (result, _portable(error)), everyone=True)
        _with_files(None)
        if group.rank:
            result, error = sent
        if error is not None:
            raise error
        return result

    return on_main


@contextmanager
def same_random() -> Iterator[None]:
    """Inside, every rank draws the numbers that rank 0 draws."""
    group, job = world.group(), open_jobs.current()
    with ExitStack() as undo:
        if group.size > 1 and job and job.trainings:
            undo.enter_context(job.trainings.same_random())
        elif group.size > 1:
            own = Globals.read()
            group.broadcast("share the random streams", own, everyone=True).write()
            if group.rank:
                undo.callback(own.write)
        yield


def _from_all(name: str, value: T) -> list[T]:
    group = world.group()
    if group.size == 1:
        return [value]
    if builtins.any(isinstance(leaf, torch.Tensor) for leaf in torch.utils._pytree.tree_leaves(value)):
        value = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)
    return _with_files(list(group.gather(f"call hvdrl.{name}()", value, everyone=True).values()))


def _settle_files() -> None:
    if files := open_jobs.files():
        files.meet(fully=True)


def _with_files(result: T) -> T:
    """A script may take any collective for a barrier, and then read the files of the other ranks."""
    if files := open_jobs.files():
        files.share()
    return result


def _reduce(name: str, x: Any, finish: Callable[[Any, int], Any]) -> Any:
    """Containers, and values whose types differ between ranks, are gathered and added here."""
    group = world.group()
    if isinstance(group, Lockstep) and (total := addition.add(group, f"call hvdrl.{name}()", x)) is not None:
        return _with_files(addition.narrowed(finish(total, group.size), x))

    def reduce(values: list[Any]) -> Any:
        total = functools.reduce(operator.add, map(addition.widened, values))
        return addition.narrowed(
            finish(total, len(values)), functools.reduce(operator.add, [v * 0 for v in values])
        )

    return _combine(_from_all(name, x), x, reduce)


def _combine(values: list[Any], own: Any, reduce: Callable[[list[Any]], Any]) -> Any:
    if len({_form(value) for value in values}) > 1:
        forms = "; ".join(f"rank {rank} has {_form(value)}" for rank, value in enumerate(values))
        raise SyncError(
            f"{call_site()}: the ranks' values do not fit together: {forms}. Use hvdrl.gather() for these."
        )
    if isinstance(own, Mapping):
        return {key: _combine([value[key] for value in values], own[key], reduce) for key in own}
    if isinstance(own, (list, tuple)):
        items = [_combine(list(column), item, reduce) for item, *column in zip(own, *values, strict=True)]
        return items if isinstance(own, list) else tuple(items)
    if isinstance(own, (str, bytes, type(None))):
        raise TypeError(f"{call_site()}: cannot add up {own!r}. Use hvdrl.gather() for what is not a number.")
    result = reduce([value * 1 for value in values])  # Booleans are counted.
    return result.to(own.device) if isinstance(own, torch.Tensor) else result


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {sorted(map(str, value))}"
    if isinstance(value, (list, tuple)):
        return f"{len(value)} items"
    return "None" if value is None else f"the shape {tuple(np.shape(value))}"


def _portable(error: Exception | None) -> Exception | None:
    """Not every exception survives pickling."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception(error)))
    return error
