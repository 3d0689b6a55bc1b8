"""Compares the ranks at every optimizer step, whatever loop takes it."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hvdrl.comm.lanes import Lane
from hvdrl.sync import buffer
from tests.support.models import assert_same_everywhere


@contextmanager
def every_step_compared(at_least=2):
    """After each step, the optimizer's parameters and state must be bit-identical. Yields the optimizers."""
    stepped = []

    def compare(optimizer, args, kwargs):
        params = [
            param for group in optimizer.param_groups for param in group["params"] if param.requires_grad
        ]
        state = [v for p in params for v in optimizer.state.get(p, {}).values() if torch.is_tensor(v)]
        assert_same_everywhere(params + state)
        stepped.append(optimizer)

    with register_optimizer_step_post_hook(compare):
        yield stepped
    assert len(stepped) >= at_least


@contextmanager
def rates_at_each_step():
    """Yields the learning rates that each optimizer has stepped with."""
    used = defaultdict(list)
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: used[optimizer].append(optimizer.param_groups[0]["lr"])
    ):
        yield used


def small_buckets():
    """Inside, a model of a few hundred weights counts as large."""
    return mock.patch.multiple(buffer, LARGE=512, BUCKET=256)


@contextmanager
def early_sums():
    """Gives a list with an entry for each early sum that ends: whether it was used."""
    fates, original = [], Lane.finish

    def finish(lane, count, after_each):
        fates.extend([after_each is not None] * bool(count))
        original(lane, count, after_each)

    with mock.patch.object(Lane, "finish", finish):
        yield fates
