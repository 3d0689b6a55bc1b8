"""torch's learning rate schedulers, in a training whose steps each stand for several of the script's."""

from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hvdrl.base.objects import with_subclasses
from hvdrl.base.patches import Patches


def repeat_steps(patches: Patches, times: Callable[[], int]) -> None:
    """Each call of `step()` is made that many times. One that is given its epoch, or a metric, is left alone."""
    inside = False

    def once(original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        nonlocal inside
        before, inside = inside, True  # A scheduler steps those that it holds, and itself as it is built.
        try:
            original(scheduler, *args, **kwargs)
        finally:
            inside = before

    def step(original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        for _ in range(1 if inside or args or kwargs else times()):
            once(original, scheduler, *args, **kwargs)

    for kind in dict.fromkeys(with_subclasses(LRScheduler)):
        for name, wrapper in (("step", step), ("__init__", once)):
            if name in vars(kind) and not issubclass(kind, ReduceLROnPlateau):
                patches.wrap(kind, name, wrapper)
