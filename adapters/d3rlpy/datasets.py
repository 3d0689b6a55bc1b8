"""Turns the dataset that a script passes to `fit` into this rank's part of it."""

import copy
import dataclasses
from collections.abc import Sized
from typing import Any, Literal

from d3rlpy.algos.utility import assert_action_space_with_dataset
from d3rlpy.dataset import FIFOBuffer, InfiniteBuffer, MixedReplayBuffer, ReplayBuffer, TransitionMiniBatch

from hvdrl import SyncError
from hvdrl.adapter import Session, fingerprint
from hvdrl.adapters.d3rlpy import prefetch, scalers
from hvdrl.adapters.d3rlpy.learnable import Algo
from hvdrl.adapters.d3rlpy.sampler import Sampler, samples_as_stock, vectorised
from hvdrl.adapters.d3rlpy.shard import Shard

Edits = Literal["never", "between epochs", "between steps"]
"""When the script's own code runs during `fit`, and so may edit the data, as one that relabels rewards does."""


class RankDataset:
    """What d3rlpy's loop sees. It samples this rank's batch, and is otherwise the script's dataset."""

    def __init__(self, own: Any, dataset_info: Any, batch_size: int, device: str, edits: Edits) -> None:
        self.dataset_info = dataset_info
        self._own = own
        self._batch_size = batch_size
        self._device = device
        self._edits = edits
        self._fast = isinstance(getattr(own, "_buffer", None), Shard)
        self._sampler: Sampler | prefetch.Prefetcher | None = None
        self._version = -1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def sample_transition_batch(self, batch_size: int) -> TransitionMiniBatch:
        if self._fast and self._own.buffer.refresh() != self._version:
            # Not rebuilt for a dataset that keeps growing: that would cost more than it saves.
            self._sampler = self._fastest() if self._version < 0 else None
            self._version = self._own.buffer.refresh()
        if self._sampler:
            return self._sampler.sample(self._batch_size)
        return self._own.sample_transition_batch(self._batch_size)

    def sample_trajectory_batch(self, batch_size: int, length: int) -> Any:
        return self._own.sample_trajectory_batch(self._batch_size, length)

    def start_epoch(self) -> None:
        if isinstance(self._sampler, prefetch.Prefetcher):
            self._sampler.forget()

    def _fastest(self) -> Sampler | prefetch.Prefetcher | None:
        sampler = vectorised(self._own, editable=self._edits != "never")
        if (
            sampler
            and self._edits != "between steps"
            and prefetch.gains(sampler, self._batch_size, self._device)
        ):
            return prefetch.Prefetcher(sampler, self._device)
        return sampler


def prepare(session: Session, algo: Algo, dataset: Any, batch_size: int, edits: Edits) -> RankDataset:
    """Fit the scalers on the data of all ranks, then take this rank's part."""
    parts = _parts(dataset)
    same = [_is_same_everywhere(session, part) for part in parts]
    info = _common_info(session, dataset.dataset_info)
    assert_action_space_with_dataset(algo, info)
    if all(same):
        scalers.fit(algo, dataset)
    else:
        # A part that all ranks hold is counted once.
        counted = [
            part for part, shared in zip(parts, same, strict=True) if not shared or session.group.leads
        ]
        scalers.pool(session.group, algo, [e for part in counted for e in part.episodes], dataset)
    scalers.require_same(session.group, algo)
    own = [_own_part(session, part, shared) for part, shared in zip(parts, same, strict=True)]
    sampled = own[0]
    if len(parts) > 1:
        sampled = copy.copy(dataset)
        sampled._primary_replay_buffer, sampled._secondary_replay_buffer = own
    return RankDataset(sampled, info, batch_size, algo._device, edits)


def contents(dataset: Any) -> list[tuple[Any, ...]]:
    """The arrays that tell one dataset from another."""
    return [(e.observations, e.actions, e.rewards, bool(e.terminated)) for e in dataset.episodes]


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, MixedReplayBuffer):
        return [dataset.primary_replay_buffer, dataset.secondary_replay_buffer]
    return [dataset]


def _is_same_everywhere(session: Session, dataset: Any) -> bool:
    each = list(map(fingerprint, contents(dataset)))
    if not (same := session.group.agree("compare datasets", (len(each), hash(tuple(each))))):
        session.data.compare_data("the dataset's episodes", each, dataset)
    return same


def _common_info(session: Session, info: Any) -> Any:
    """d3rlpy guesses the action space from the episodes, and one rank's may lack some actions."""
    infos = session.group.gather("compare datasets", info)
    shapes = {
        r: repr([list(i.observation_signature.shape), list(i.action_signature.shape)])
        for r, i in infos.items()
    }
    if len(set(shapes.values())) > 1:
        found = ", ".join(f"{shape} on rank {rank}" for rank, shape in shapes.items())
        raise SyncError(
            f"The ranks' datasets have different observation and action shapes: {found}. Load one task."
        )
    # Continuous actions that happen to be whole numbers are taken for discrete ones, never the reverse.
    kinds = [i for i in infos.values() if i.action_space.name == "CONTINUOUS"] or list(infos.values())
    return dataclasses.replace(
        info, action_space=kinds[0].action_space, action_size=max(i.action_size for i in kinds)
    )


def _own_part(session: Session, dataset: Any, shared: bool) -> Any:
    group = session.group
    if not _is_plain(dataset):
        session.record.note(
            "shards",
            f"none: hvdrl cannot divide this {type(dataset).__name__}, so each rank samples all of its own",
        )
        return dataset
    spans = Shard.spans_of(dataset.buffer)
    if shared and session.options.shard:
        otherwise = "pass shard=False to let every rank sample all of them"
        chosen = session.data.partition([span.transitions for span in spans], "episodes", otherwise)[
            group.position
        ]
        how = "shards of one dataset"
    else:
        chosen = list(range(len(spans)))
        how = (
            "the whole dataset on every rank" if shared else "the ranks' datasets differ, so each is a shard"
        )
    own = copy.copy(dataset)
    own._buffer = Shard(dataset.buffer, spans, chosen)
    sizes = list(group.gather("compare shards", (len(chosen), own.transition_count)).values())
    episodes, transitions = (_listing(column) for column in zip(*sizes, strict=True))
    session.record.note("shards", f"{episodes} episodes, {transitions} transitions ({how})")
    return own


def _is_plain(dataset: Any) -> bool:
    """Whether it samples from one of d3rlpy's own buffers. A subclass may index them in its own way."""
    if not isinstance(dataset, ReplayBuffer) or type(dataset.buffer) not in (InfiniteBuffer, FIFOBuffer):
        return False
    return samples_as_stock(dataset) or not any(
        isinstance(v, Sized) and len(v) >= dataset.size() for v in _extras(dataset)
    )


def _extras(dataset: Any) -> list[Any]:
    """A subclass's own attributes. One with an entry per episode or transition would not fit a shard."""
    return [value for name, value in vars(dataset).items() if name != "_buffer"]


def _listing(counts: tuple[int, ...]) -> str:
    return " + ".join(map(str, counts)) if len(counts) <= 8 else f"{min(counts)} to {max(counts)}"
