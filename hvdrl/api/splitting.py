"""What a loop of the script's own needs for `batch="split"`."""

import torch

from hvdrl.data import dealing
from hvdrl.host.placement import placement
from hvdrl.job import open_jobs
from hvdrl.options import Options


def share(count: int) -> int:
    """This rank's part of a number of samples or environments. Without `batch="split"` it is the whole number."""
    job = open_jobs.current()
    splits = job.budget.splits if job else Options.from_environment().splits
    if count != int(count) or count < (placement().size if splits else 0):
        raise ValueError(
            f"share() takes a whole number that gives each rank at least one, and not {count!r}."
        )
    if job:
        if job.ranks and splits:
            job.ranks.batches.of_the_script = True
        return job.budget.share(int(count))
    return len(dealing.span(int(count), placement().rank, placement().size)) if splits else int(count)


def batch_mean(x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    """The mean of all ranks' `x`, where `mask` is true. Gradients pass through it, and every rank must call it."""
    return _statistic("mean", x, mask)


def batch_std(x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Likewise the deviation, as `Tensor.std` gives it."""
    return _statistic("std", x, mask)


def _statistic(name: str, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    chosen = x if mask is None else x[mask.to(torch.bool).expand_as(x)]
    job = open_jobs.current()
    if job and job.ranks and job.state.distributed:
        return job.ranks.batches.statistic(name, chosen)
    return getattr(chosen if chosen.is_floating_point() else chosen.float(), name)()
