"""Settings that hold only while an optimizer steps, so that schedulers and saved files never see them."""

from typing import Any

from torch.optim import Optimizer


class StepTuning:
    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def apply(self, optimizer: Optimizer, lr_factor: float) -> None:
        for group in optimizer.param_groups:
            if lr_factor != 1 and group.get("lr") is not None:
                self._set(group, "lr", group["lr"] * lr_factor)

    def restore(self) -> None:
        for (_, name), (group, value) in self._before.items():
            group[name] = value
        self._before.clear()

    def _set(self, group: dict[str, Any], name: str, value: Any) -> None:
        # An optimizer that wraps another shares its groups, and both run the hooks.
        if (id(group), name) not in self._before:
            self._before[id(group), name] = group, group[name]
            group[name] = value
