"""Divides items among ranks."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.frames import call_site
from hvdrl.comm.group import Group
from hvdrl.errors import SyncError

Weight = Callable[[Any], float] | Iterable[float] | None


def partition(weights: Sequence[float], parts: int) -> list[list[int]]:
    """Indices for each part, in order. No two parts' totals differ by more than the largest weight."""
    heap = [(0.0, 0, part) for part in range(parts)]
    chosen: list[list[int]] = [[] for _ in range(parts)]
    for index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        total, count, part = heap[0]
        chosen[part].append(index)
        heapq.heapreplace(heap, (total + weights[index], count + 1, part))
    return [sorted(indices) for indices in chosen]


def require_enough(count: int, ranks: int, noun: str, otherwise: str) -> None:
    """Raise if some rank would get none of the items. `otherwise` is a second way out."""
    if count < ranks:
        raise ValueError(
            f"{call_site()}: {count} {noun} are too few to give each of {ranks} ranks its own. "
            f"Start at most {count} ranks, or {otherwise}."
        )


def shard(group: Group, items: Iterable[Any], weight: Weight = None) -> Any:
    """This rank's part of the items, in a container of their kind."""
    whole: Any = items if hasattr(items, "__len__") and hasattr(items, "__getitem__") else list(items)
    if isinstance(whole, dict):
        whole = list(whole)
    indices = own_indices(group, whole, weight)
    if group.size > 1:
        require_enough(len(whole), group.size, "items", "let every rank use all of them")
    return _take(whole, indices)


def own_indices(group: Group, whole: Any, weight: Weight) -> list[int]:
    """A collective. This rank's indices, once the ranks are known to hold the same items."""
    weights = _weights(whole, weight)
    if group.size == 1:
        return list(range(len(whole)))
    each = [*map(fingerprint, whole)] if isinstance(whole, (list, tuple)) else fingerprint(whole)
    own = len(whole), hash((*each, *weights) if isinstance(each, list) else (each, *weights))
    ranks = group.gather("shard items", own, everyone=True)
    if len(set(ranks.values())) > 1:
        counts = ", ".join(f"{count} on rank {rank}" for rank, (count, _) in ranks.items())
        raise SyncError(
            f"{call_site()}: the ranks passed different items or weights to shard() ({counts}), so their parts "
            "would overlap. Pass the same items in the same order: sort them, or draw them inside "
            "`with hvdrl.same_random():`. Items that are a rank's own already need no sharding."
        )
    return partition(weights, group.size)[group.rank]


def _weights(items: Any, weight: Weight) -> list[float]:
    if weight is None:
        return [1.0] * len(items)
    weights = (
        [float(weight(items[i])) for i in range(len(items))] if callable(weight) else [*map(float, weight)]
    )
    if len(weights) != len(items):
        raise ValueError(
            f"shard() got {len(items)} items and {len(weights)} weights. Give one weight per item."
        )
    for index, value in enumerate(weights):
        if not 0 <= value < math.inf:
            raise ValueError(f"Item {index} has the weight {value}. Weights must be finite and not negative.")
    return weights


def _take(items: Any, indices: list[int]) -> Any:
    if isinstance(items, (np.ndarray, torch.Tensor)):
        return items[indices]
    if isinstance(items, torch.utils.data.Dataset):
        return torch.utils.data.Subset(items, indices)
    return [items[index] for index in indices]
