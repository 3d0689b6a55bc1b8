"""Shards a `DataLoader` whose dataset is the same on every rank."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.frames import call_site
from hvdrl.base.messages import log, warn
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data.budget import Budget
from hvdrl.data.shards import require_enough

_ENDLESS = 100_000_000  # A sampler this long is a stream, and its order is not worth sending.


@dataclass
class _Known:
    shared: bool = True
    """Whether all ranks hold the same dataset. Once they have not, it is never asked again."""
    whole: bool = False
    """Whether the latest pass was an evaluation, which every rank makes over all of it."""
    purpose: Literal["training", "evaluation"] | None = None
    """Set where an adapter has said what the loader is for, so that it need not be guessed."""


def deal_samples(order: list[Any], size: int, ranks: int, drop_last: bool) -> list[list[list[Any]]]:
    """Each rank's batches. Step by step they make up one process's batches of `ranks * size`."""
    steps = count_steps(len(order), size * ranks, drop_last)
    dealt = []
    for rank in range(ranks):
        own = order[: steps * size * ranks][rank::ranks]
        batches = [own[start : start + size] for start in range(0, len(own), size)]
        if len(batches) < steps:  # Too few samples were left, and every rank must take as many steps.
            batches.append([batches[-1].pop() if size > 1 else order[rank]])
        dealt.append(batches)
    return dealt


def deal_batches(batches: list[Any], ranks: int) -> list[list[Any]]:
    """For batches that must stay whole. The first ones are repeated to fill the last step."""
    filled = batches + batches[: -len(batches) % ranks]
    return [filled[rank::ranks] for rank in range(ranks)]


def count_steps(samples: int, size: int, drop_last: bool) -> int:
    """How many batches of that size the samples make."""
    return samples // size if drop_last else -(-samples // size)


class Loaders:
    """Decides, at each pass over a loader, whether its batches are dealt out among the ranks."""

    def __init__(self, group: Group, state: JobState, budget: Budget, note: Callable[[str], None]) -> None:
        """`note` adds a line about shards to the start summary."""
        self._group = group
        self._state = state
        self._budget = budget
        self._note = note
        self._known = WeakIdKeyDictionary()
        self._warned = False

    def note_built(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader.dataset, IterableDataset):
            self._note("an IterableDataset is not divided: give it hvdrl.shard() of its sources")
        elif self._may_shard(loader):
            self._is_shared(loader)  # Now, so that `len(loader)` is right before the first pass.

    def index_sampler(self, loader: DataLoader[Any], sampler: Any) -> Any:
        """What the loader draws its indices from, in place of its own sampler."""
        if reason := _why_indivisible(loader):
            log.debug("loader: not sharded, because %s", reason)
            return sampler
        return _IndexSampler(self, loader, sampler)

    def divide(self, loader: DataLoader[Any], purpose: Literal["training", "evaluation"]) -> None:
        """A collective. Have every pass over this loader dealt out, in any grad mode."""
        known = self._known.setdefault(loader, _Known())
        known.purpose, known.whole = purpose, False
        if self._may_shard(loader) and self._is_shared(loader) and purpose == "evaluation":
            plain = type(loader.batch_sampler) is BatchSampler or loader.batch_sampler is None
            known.shared = len(loader.sampler if plain else loader.batch_sampler) >= len(self._group.active)  # type: ignore[arg-type]

    def length(self, loader: DataLoader[Any], sampler: Any) -> int:
        known = self._known.get(loader, _Known())
        if not self._may_shard(loader) or known.whole:
            return len(sampler)
        ranks = len(self._group.active) if known.shared else 1
        if type(sampler) is not BatchSampler:
            return count_steps(len(sampler), ranks, False)
        size = self._batch_size(known, sampler)
        return count_steps(len(sampler.sampler), size * ranks, sampler.drop_last)  # type: ignore[arg-type]

    def batches(self, loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
        known = self._known.setdefault(loader, _Known())
        if self._state.training and not known.purpose:
            known.whole = not torch.is_grad_enabled()
        if reason := self._why_whole(loader):
            log.debug("loader: not sharded at %s, because %s", call_site(), reason)
            yield from sampler
            return
        plain = type(sampler) is BatchSampler
        size = self._batch_size(known, sampler) if plain else 0
        if not self._is_shared(loader):
            why = "its dataset differs between ranks" if self._state.options.shard else "shard=False is set"
            log.debug("loader: not sharded at %s, because %s", call_site(), why)
            resized = BatchSampler(sampler.sampler, size, sampler.drop_last) if plain else sampler
            yield from self._counted(known, resized)
            return
        group = self._group
        order = group.broadcast(
            "shard a DataLoader", list(sampler.sampler if plain else sampler) if group.leads else 0
        )
        ranks = len(group.active)
        require_enough(len(order), ranks, "samples" if plain else "batches", "set shard=False")
        dealt = deal_samples(order, size, ranks, sampler.drop_last) if plain else deal_batches(order, ranks)
        self._note(
            f"a DataLoader's {len(order)} {'samples' if plain else 'batches'}, dealt to {ranks} ranks",
        )
        log.debug("loader: sharded at %s, because all ranks hold its dataset", call_site())
        steps = self._state.steps
        own = dealt[group.position]
        yield from self._counted(known, own)
        # Workers read ahead, so a short pass can end here before the script has seen its first batch.
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        idle = steps == self._state.steps and len(own) > ahead
        if idle and not known.purpose and not self._warned and group.leads:
            self._warned = True
            warn(
                "No optimizer stepped during this pass over a DataLoader, and each rank saw only its share. "
                "If it is an evaluation, run the loop under torch.no_grad(), and every rank sees all of it."
            )

    def _batch_size(self, known: _Known, sampler: BatchSampler) -> int:
        configured = sampler.batch_size
        return configured if known.purpose == "evaluation" else self._budget.batch(configured)

    def _counted(self, known: _Known, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            if known.purpose != "evaluation":
                self._state.samples += len(batch) if isinstance(batch, list) else 1
            yield batch

    def _may_shard(self, loader: DataLoader[Any]) -> bool:
        return not self._why_whole(loader)

    def _why_whole(self, loader: DataLoader[Any]) -> str:
        """Why this rank would now pass over all of the loader. Empty if it would not."""
        if not self._state.distributed:
            return "this rank is working alone"
        if not self._known.get(loader, _Known()).purpose:
            if not self._state.training:
                return "training has not started"
            if not torch.is_grad_enabled():
                return "a pass under torch.no_grad() is taken for an evaluation"
        return _why_indivisible(loader)

    def _is_shared(self, loader: DataLoader[Any]) -> bool:
        """Asked at each pass, because a replay buffer starts out empty on all ranks and then differs."""
        known = self._known.setdefault(loader, _Known())
        known.shared = known.shared and self._state.options.shard
        if known.shared:
            subset = getattr(loader.sampler, "indices", None)
            own = len(loader.sampler), fingerprint(loader.dataset), fingerprint(subset)  # type: ignore[arg-type]
            known.shared = self._group.agree("shard a DataLoader", own)
            if not known.shared:
                self._note("a DataLoader's dataset differs between ranks, so each uses all of its own")
        return bool(known.shared)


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
