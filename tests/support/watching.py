"""Compares the ranks at every optimizer step, whatever loop takes it."""

from collections import defaultdict
from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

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
