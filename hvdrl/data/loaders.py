"""Shards a `DataLoader` whose dataset is the same on every rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
)
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log, warn
from hvdrl.base.source import guarded_by_rank
from hvdrl.base.state import JobState
from hvdrl.comm.group import Group
from hvdrl.data import dealing, usage
from hvdrl.data.budget import Budget
from hvdrl.data.contents import Contents
from hvdrl.data.dealing import count_steps
from hvdrl.data.overlap import Overlaps
from hvdrl.data.shards import require_enough
from hvdrl.errors import UnsupportedError

_ENDLESS = 100_000_000  # A sampler this long is a stream, and its order is not worth sending.


class Surroundings(NamedTuple):
    """What the loaders need from the rest of the job."""

    note: Callable[[str], None]
    """Adds a line about shards to the start summary."""
    notice: Callable[[], None]
    """Brings `JobState.training` up to date."""
    is_local: Callable[[Any], bool]
    has_recurrent_model: Callable[[], bool]


@dataclass
class _Known:
    name: str = "a DataLoader"
    shared: bool = True
    """Whether all ranks hold the same dataset. Once they have not, it is never asked again."""
    compared: bool = False
    whole: Literal["during a training", "outside one"] | None = None
    """When the latest pass was made, if every rank made it over all of the data."""
    in_pass: bool = False
    trained: bool = False
    """Whether an optimizer has stepped during a pass."""
    keeps_length: bool = False
    """Whether the script has taken its length before the training, and so counts on that many steps."""
    purpose: Literal["training", "evaluation"] | None = None
    """Set where an adapter has said what the loader is for, so that it need not be guessed."""


class Loaders:
    """Decides, at each pass over a loader, whether its batches are dealt out among the ranks."""

    def __init__(
        self, group: Group, state: JobState, budget: Budget, overlaps: Overlaps, around: Surroundings
    ) -> None:
        self._group = group
        self._state = state
        self._budget = budget
        self._overlaps = overlaps
        self._around = around
        self._known = WeakIdKeyDictionary()
        self._contents = Contents()
        self._warned = False

    def note_built(self, loader: DataLoader[Any]) -> None:
        self._around.notice()
        self._known[loader] = _Known(f"the DataLoader from {call_site(short=True)}")
        if isinstance(loader.dataset, IterableDataset):
            self._around.note("an IterableDataset is not divided: give it hvdrl.shard() of its sources")
        elif self._may_shard(loader):
            self._is_shared(loader)  # Now, so that `len(loader)` is right before the first pass.

    def compare_new(self) -> None:
        """A collective, as a training starts. From here on `len(loader)` is right for the loaders that exist."""
        counts: Counter[str] = Counter()
        new = {}
        for loader, known in reversed(list(self._known.items())):
            if not known.compared and not _why_indivisible(loader):
                counts[known.name] += 1
                new[known.name, counts[known.name]] = loader
        ranks = self._group.gather(
            "compare the loaders", {key: self._contents.of(loader) for key, loader in new.items()}
        ).values()
        for key in next(iter(ranks)):
            if all(key in found for found in ranks):
                self._decide(new[key], len({found[key] for found in ranks}) == 1)

    def index_sampler(self, loader: DataLoader[Any], sampler: Any) -> Any:
        """What the loader draws its indices from, in place of its own sampler."""
        if reason := _why_indivisible(loader):
            log.debug("loader: not sharded, because %s", reason)
            return sampler
        return _IndexSampler(self, loader, sampler)

    def divide(self, loader: DataLoader[Any], purpose: Literal["training", "evaluation"]) -> None:
        """A collective. Have every pass over this loader dealt out, in any grad mode."""
        known = self._known.setdefault(loader, _Known())
        known.purpose, known.whole, known.keeps_length = purpose, None, False
        plain = type(loader.batch_sampler) is BatchSampler
        reason = _why_indivisible(loader) or ("" if plain else "it makes its own batches")
        if reason and purpose == "training" and self._state.options.batch == "split":
            raise UnsupportedError(
                f"batch='split' cannot divide the batches of {known.name}, because {reason}. "
                "Divide its batch size by hvdrl.size() yourself, and leave the option out."
            )
        if self._may_shard(loader) and self._is_shared(loader) and purpose == "evaluation":
            source = loader.sampler if plain or loader.batch_sampler is None else loader.batch_sampler
            known.shared = len(source) >= len(self._group.active)  # type: ignore[arg-type]

    def length(self, loader: DataLoader[Any], sampler: Any) -> int:
        self._around.notice()
        known = self._known.setdefault(loader, _Known())
        if self._is_before_training(known) and not (known.trained or known.in_pass or known.keeps_length):
            known.keeps_length = self._state.options.batch == "per_rank" and usage.keeps_length(
                bool(known.whole)
            )
        just_passed = known.whole == "during a training" or (known.whole and not self._state.training)
        if just_passed or known.keeps_length or self._why_whole(loader, ahead=known.trained):
            return len(sampler)
        ranks = len(self._group.active) if known.shared and self._state.options.shard else 1
        if type(sampler) is not BatchSampler:
            return count_steps(len(sampler), ranks, False)
        size = self._batch_size(known, sampler)
        return count_steps(len(sampler.sampler), size * ranks, sampler.drop_last)  # type: ignore[arg-type]

    def start_pass(self, loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
        self._known.setdefault(loader, _Known()).in_pass = True  # `list(loader)` asks for the length next.
        return self._batches(loader, sampler)

    def _batches(self, loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
        known = self._known[loader]
        self._around.notice()
        steps = self._state.steps
        reason = self._why_whole(loader)
        known.whole, known.in_pass = None, False
        if reason:
            known.whole = "during a training" if self._state.training else "outside one"
            log.debug("loader: not sharded at %s, because %s", call_site(), reason)
            yield from self._whole(loader, sampler)
            return
        plain = type(sampler) is BatchSampler
        size = self._batch_size(known, sampler) if plain else 0
        if not self._is_shared(loader, at_a_pass=True):
            why = "its dataset is each rank's own" if self._state.options.shard else "shard=False is set"
            log.debug("loader: not sharded at %s, because %s", call_site(), why)
            yield from self._counted(
                known, BatchSampler(sampler.sampler, size, sampler.drop_last) if plain else sampler
            )
            return
        own = self._deal(loader, sampler, size)
        log.debug("loader: sharded at %s, because all ranks hold its dataset", call_site())
        yield from self._counted(known, own)
        # Workers read ahead, so a short pass can end here before the script has seen its first batch.
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        idle = steps == self._state.steps and len(own) > ahead
        if idle and not known.purpose and not self._warned and self._group.leads:
            self._warned = True
            warn(
                "No optimizer stepped during this pass over a DataLoader, and each rank saw only its share. "
                "If it is an evaluation, run the loop under torch.no_grad(), and every rank sees all of it."
            )

    def _whole(self, loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
        """If the pass turns out to go on with a training that seemed to have ended, the rest is dealt out."""
        known, steps, batches = self._known[loader], self._state.steps, iter(sampler)
        may_turn = steps and self._is_before_training(known)
        for batch in batches:
            yield batch
            if may_turn and self._state.steps > steps and self._may_shard(loader) and not guarded_by_rank():
                may_turn = False
                if self._is_shared(loader, at_a_pass=True):
                    rest = self._group.broadcast("shard a DataLoader", list(batches))
                    deal = (
                        dealing.deal_rounds
                        if known.keeps_length or self._state.options.batch == "split"
                        else dealing.deal_batches
                    )
                    yield from self._counted(known, deal(rest, len(self._group.active))[self._group.position])

    def _deal(self, loader: DataLoader[Any], sampler: Any, size: int) -> list[Any]:
        """A collective. This rank's batches."""
        group, known, ranks = self._group, self._known[loader], len(self._group.active)
        plain = type(sampler) is BatchSampler
        whole_batches = known.keeps_length or self._follows_on(loader, known)
        source = sampler.sampler if plain and not whole_batches else sampler
        own = (list(source), whole_batches, known.keeps_length) if group.leads else None
        order, whole_batches, known.keeps_length = group.broadcast("shard a DataLoader", own)
        if known.keeps_length:
            self._around.note(
                f"{known.name} keeps the {len(order)} steps a pass that the script counted before its optimizer "
                "was built. Take len(loader) after that, and the ranks divide each pass"
            )
            return dealing.deal_rounds(order, ranks)[group.position]
        self._budget.divides_passes = True
        if whole_batches:
            self._around.note(
                f"{known.name} is in order and may carry state, so each rank gets one stretch of it"
            )
            return dealing.deal_stretches(order, ranks, plain and sampler.drop_last)[group.position]
        noun = "samples" if plain else "batches"
        require_enough(len(order), ranks, noun, "set shard=False")
        self._around.note(f"a DataLoader's {len(order)} {noun}, dealt to {ranks} ranks")
        dealt = (
            dealing.deal_samples(order, size, ranks, sampler.drop_last)
            if plain
            else dealing.deal_batches(order, ranks)
        )
        return dealt[group.position]

    def _follows_on(self, loader: DataLoader[Any], known: _Known) -> bool:
        """Whether each batch may continue the one before. A split batch keeps its rows, and so their order."""
        if not self._group.leads or known.purpose == "evaluation" or self._state.options.batch == "split":
            return False
        in_order = type(loader.sampler) is SequentialSampler
        return in_order and (self._around.has_recurrent_model() or usage.carries_state())

    def _batch_size(self, known: _Known, sampler: BatchSampler) -> int:
        configured = sampler.batch_size
        return configured if known.purpose == "evaluation" else self._budget.batch(configured, by_loader=True)

    def _counted(self, known: _Known, batches: Iterable[Any]) -> Iterator[Any]:
        steps = self._state.steps
        for batch in batches:
            if known.purpose != "evaluation":
                self._state.samples += len(batch) if isinstance(batch, list) else 1
            yield batch
            known.trained = known.trained or self._state.steps > steps

    def _is_before_training(self, known: _Known) -> bool:
        together = self._state.distributed and not self._state.training
        return together and not known.purpose and torch.is_grad_enabled()

    def _may_shard(self, loader: DataLoader[Any]) -> bool:
        return not self._why_whole(loader)

    def _why_whole(self, loader: DataLoader[Any], ahead: bool = False) -> str:
        """Why this rank would now pass over all of the loader, or would `ahead` in a training. Empty if not."""
        if not self._state.distributed:
            return "this rank is working alone"
        if self._around.is_local(loader) or self._around.is_local(loader.dataset):
            return "it was passed to hvdrl.local()"
        if not self._known.get(loader, _Known()).purpose:
            if not torch.is_grad_enabled():
                return "a pass under torch.no_grad() is taken for an evaluation"
            if not self._state.training and not ahead:
                return "training has not started"
        return _why_indivisible(loader)

    def _is_shared(self, loader: DataLoader[Any], at_a_pass: bool = False) -> bool:
        """Asked at each pass, because a replay buffer starts out empty on all ranks and then differs."""
        known = self._known.setdefault(loader, _Known())
        known.shared = known.shared and self._state.options.shard
        if known.shared:
            self._decide(
                loader, self._group.agree("shard a DataLoader", self._contents.of(loader, at_a_pass))
            )
        return bool(known.shared)

    def _decide(self, loader: DataLoader[Any], shared: bool) -> None:
        known = self._known[loader]
        known.shared, known.compared = shared, True
        if not shared:
            self._around.note("a DataLoader's dataset differs between ranks, so each uses all of its own")
            subset = getattr(loader.sampler, "indices", None)
            rows = loader.dataset if subset is None else Subset(loader.dataset, subset)
            self._overlaps.compare(f"the dataset of {known.name}", rows, loader, loader.dataset)


@dataclass
class _IndexSampler:
    loaders: Loaders
    loader: DataLoader[Any]
    sampler: Any

    def __iter__(self) -> Iterator[Any]:
        return self.loaders.start_pass(self.loader, self.sampler)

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
