"""A pass over a `DataLoader` keeps its length and its batches. The ranks start at different places in it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.frames import call_site
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data import dealing
from hvdrl.data.budget import Budget
from hvdrl.data.contents import Contents
from hvdrl.data.overlap import Overlaps
from hvdrl.data.shards import require_enough
from hvdrl.errors import UnsupportedError

Purpose = Literal["training", "evaluation"]

_WHAT = "share a DataLoader"
_ENDLESS = 100_000_000  # A sampler this long is a stream, and its order is not worth sending.


class Surroundings(Protocol):
    """What the loaders need from the rest of the job."""

    def is_local(self, thing: object) -> bool: ...
    def is_about_to_train(self) -> bool:
        """Whether a pass that starts now is one to train on. If so, the ranks are apart from here on."""


@dataclass
class _Known:
    shared: bool = True
    """Whether all ranks hold the same data. Once they have not, it is never asked again."""
    short: bool | None = None
    """Whether the latest pass was cut to one rank's share."""
    purpose: Purpose | None = None
    """Set by the adapter of a library that counts its own steps, and expects a pass to be a share."""
    parts: deque[tuple[int, int]] = field(default_factory=deque)
    """Of each divided batch that is yet to be delivered: this rank's rows, and all."""


class Loaders:
    """Decides, at each pass over a loader, which batches this rank gets."""

    def __init__(
        self, group: Group, state: JobState, budget: Budget, overlaps: Overlaps, around: Surroundings
    ) -> None:
        self._group = group
        self._state = state
        self._budget = budget
        self._overlaps = overlaps
        self._around = around
        self._loaders = WeakIdKeyDictionary()
        self._contents = Contents()

    def iterate(self, loader: DataLoader[Any], start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """In place of `iter(loader)`, which `start` makes."""
        self._divides(loader)  # Now, so that the workers get seeds of this rank's own.
        is_stream = isinstance(loader.dataset, IterableDataset) and self._is_eligible(loader)
        if is_stream:
            return self._stream(loader, start(), start)
        (known := self._known(loader)).parts.clear()
        return _Weighing(start(), known.parts, self._budget) if self._budget.splits else start()

    def index_sampler(self, loader: DataLoader[Any], sampler: Any) -> Any:
        """What the loader draws its indices from, in place of its own sampler."""
        return sampler if _why_indivisible(loader) else _IndexSampler(self, loader, sampler)

    def divide(self, loader: DataLoader[Any], purpose: Purpose) -> None:
        """A collective. Cut every pass over this loader to this rank's share, in any grad mode."""
        known, plain = self._known(loader), type(loader.batch_sampler) is BatchSampler
        known.purpose, known.short = purpose, None
        reason = _why_indivisible(loader) or ("" if plain else "it makes its own batches")
        if reason and purpose == "training" and self._state.options.batch == "split":
            raise UnsupportedError(
                f"{call_site()}: batch='split' cannot divide the batches of a DataLoader, because {reason}. "
                "Divide its batch size by hvdrl.size() yourself, and leave the option out."
            )
        comparable = self._is_eligible(loader) and not _why_indivisible(loader)
        if comparable and self._is_shared(loader) and purpose == "evaluation":
            source = loader.sampler if plain or loader.batch_sampler is None else loader.batch_sampler
            known.shared = len(source) >= len(self._group.active)  # type: ignore[arg-type]

    def length(self, loader: DataLoader[Any], sampler: Any) -> int:
        known, options = self._known(loader), self._state.options
        shortens = known.purpose or (options.sooner and torch.is_grad_enabled() and known.short is not False)
        splits = options.splits and not known.shared
        shortens = shortens and not (options.splits and known.purpose == "training")
        if not (shortens or splits) or not self._is_eligible(loader):
            return len(sampler)
        ranks = len(self._group.active) if shortens and known.shared and options.shard else 1
        if type(sampler) is not BatchSampler or not (known.purpose or splits):
            return dealing.count_steps(len(sampler), ranks, False)
        size = self._batch_size(known, sampler)
        return dealing.count_steps(len(sampler.sampler), size * ranks, sampler.drop_last)  # type: ignore[arg-type]

    def batches(self, loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
        """Of indices. A pass that was taken for an evaluation is divided from its first step on."""
        known, steps = self._known(loader), self._state.steps
        if self._divides(loader):
            yield from self._counted(known, self._own(loader, sampler))
            return
        log.debug("loader: the pass at %s is in the order of one process", call_site())
        known.short, remaining = False, iter(sampler)
        for batch in remaining:
            known.parts += [(0, 0)] * self._state.options.splits
            yield batch
            if self._state.steps > steps and self._is_eligible(loader):
                if self._is_shared(loader, at_a_pass=True):
                    remaining = iter(self._dealt(known, list(remaining)))
                yield from self._counted(known, remaining)
                return

    def _own(self, loader: DataLoader[Any], sampler: Any) -> Iterable[Any]:
        """A collective."""
        known, group, plain = self._known(loader), self._group, type(sampler) is BatchSampler
        size = self._batch_size(known, sampler) if plain else 0
        if not self._is_shared(loader, at_a_pass=True):
            log.debug("loader: the pass at %s is over this rank's own data", call_site())
            if plain and known.purpose != "evaluation":
                self._budget.batch(sampler.batch_size)
            return BatchSampler(sampler.sampler, size, sampler.drop_last) if plain else sampler
        shortens = plain and known.purpose and not (self._budget.splits and known.purpose == "training")
        source, ranks = sampler.sampler if shortens else sampler, len(group.active)
        order = group.broadcast(_WHAT, list(source) if group.leads else None)
        log.debug("loader: the ranks share the pass at %s", call_site())
        if not shortens:
            return self._dealt(known, order)
        require_enough(len(order), ranks, "samples", "set shard=False")
        self._budget.divides_passes = True
        self._state.note("shards", f"a DataLoader's {len(order)} samples, dealt to {ranks} ranks")
        return dealing.shares(order, size, sampler.drop_last, group.position, ranks)

    def _dealt(self, known: _Known, batches: list[Any]) -> list[Any]:
        options, place, ranks = self._state.options, self._group.position, len(self._group.active)
        if options.splits and known.purpose != "evaluation" and all(type(batch) is list for batch in batches):
            self._budget.batch(max(map(len, batches), default=0), now=False)
            known.parts += [(len(dealing.span(len(batch), place, ranks)), len(batch)) for batch in batches]
            return [dealing.part(batch, place, ranks) for batch in batches]
        known.short = bool(known.purpose or options.sooner)
        own = dealing.rotated(batches, place, ranks)
        if known.short:
            self._budget.divides_passes = True
            self._state.note("shards", "each rank takes one stretch of a DataLoader's batches")
            return own[: dealing.count_steps(len(own), ranks, False)]
        self._state.note(
            "shards", "each rank starts at another of a DataLoader's batches, and reads them all"
        )
        return own

    def _stream(
        self, loader: DataLoader[Any], batches: Iterator[Any], start: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """It is the same on all ranks if they get the same batch once they are apart."""
        known, group, steps = self._known(loader), self._group, self._state.steps
        for passed, batch in enumerate(batches):
            undecided = known.shared and known.purpose != "evaluation" and self._state.options.shard
            if undecided and (
                self._divides(loader) or (self._state.steps > steps and self._state.distributed)
            ):
                known.shared = group.agree(_WHAT, fingerprint(batch))
                if known.shared:
                    self._state.note("shards", "each rank takes other batches of an IterableDataset")
                    again = (itertools.islice(start(), passed, None) for _ in itertools.count())
                    passes = itertools.chain([itertools.chain([batch], batches)], again)
                    short = self._state.options.sooner
                    yield from dealing.interleaved(passes.__next__, group.position, len(group.active), short)
                    return
            yield batch

    def _batch_size(self, known: _Known, sampler: BatchSampler) -> int:
        configured = sampler.batch_size
        return configured if known.purpose == "evaluation" else self._budget.batch(configured, now=False)

    def _counted(self, known: _Known, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            if known.purpose != "evaluation":
                self._state.samples += len(batch) if isinstance(batch, list) else 1
            yield batch

    def _known(self, loader: DataLoader[Any]) -> _Known:
        return self._loaders.get(loader) or self._loaders.setdefault(loader, _Known())

    def _divides(self, loader: DataLoader[Any]) -> bool:
        if not self._state.distributed:
            return False
        about_to_train = self._around.is_about_to_train()
        return self._is_eligible(loader) and (about_to_train or bool(self._known(loader).purpose))

    def _is_eligible(self, loader: DataLoader[Any]) -> bool:
        return self._state.distributed and not any(map(self._around.is_local, (loader, loader.dataset)))

    def _is_shared(self, loader: DataLoader[Any], at_a_pass: bool = False) -> bool:
        """A collective. It is asked at each pass, because a replay buffer starts out empty on all ranks."""
        known = self._known(loader)
        known.shared = known.shared and self._state.options.shard
        if known.shared and not self._group.agree(_WHAT, self._contents.of(loader, at_a_pass)):
            known.shared = False
            self._state.note(
                "shards", "a DataLoader's dataset differs between ranks, so each uses all of its own"
            )
            subset = getattr(loader.sampler, "indices", None)
            rows = loader.dataset if subset is None else Subset(loader.dataset, subset)
            self._overlaps.compare("a DataLoader's dataset", rows, loader, loader.dataset)
        return known.shared


class _Weighing(Iterator[Any]):
    """A loader's iterator. Workers take their indices ahead, so a batch's weight is set only as it is delivered."""

    def __init__(self, batches: Iterator[Any], parts: deque[tuple[int, int]], budget: Budget) -> None:
        self._batches, self._parts, self._budget = batches, parts, budget

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        batch = next(self._batches)
        own, whole = self._parts.popleft() if self._parts else (0, 0)
        if whole:
            self._budget.weigh(own, whole)
        return batch


@dataclass
class _IndexSampler:
    loaders: Loaders
    loader: DataLoader[Any]
    sampler: Any

    def __iter__(self) -> Iterator[Any]:
        return self.loaders.batches(self.loader, self.sampler)

    def __len__(self) -> int:
        return self.loaders.length(self.loader, self.sampler)


def _why_indivisible(loader: DataLoader[Any]) -> str:
    samplers = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        return "its DistributedSampler divides it already"
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset):
        with suppress(TypeError, NotImplementedError):
            if len(source) < _ENDLESS:  # type: ignore[arg-type]
                return ""
    return "it is a stream"
