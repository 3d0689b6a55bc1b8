"""Deals one pass over a dataset out among ranks. Each function returns every rank's batches, equally many."""

from typing import Any


def deal_samples(order: list[Any], size: int, ranks: int, drop_last: bool) -> list[list[list[Any]]]:
    """Step by step they make up one process's batches of `ranks * size`."""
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


def deal_stretches(batches: list[Any], ranks: int, drop_last: bool) -> list[list[Any]]:
    """For batches that must follow each other. The last stretches overlap where the batches do not go round."""
    steps = count_steps(len(batches), ranks, drop_last)
    starts = [min(rank * steps, len(batches) - steps) for rank in range(ranks)]
    return [batches[start : start + steps] for start in starts]


def deal_rounds(batches: list[Any], ranks: int) -> list[list[Any]]:
    """For a pass that must keep its length. Each rank goes round all batches, from a start of its own."""
    starts = [rank * len(batches) // ranks for rank in range(ranks)]
    return [batches[start:] + batches[:start] for start in starts]


def count_steps(samples: int, size: int, drop_last: bool) -> int:
    """How many batches of that size the samples make."""
    return samples // size if drop_last else -(-samples // size)
