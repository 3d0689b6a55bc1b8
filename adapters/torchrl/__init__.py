"""TorchRL: loss modules with collectors and replay buffers, and its `Trainer`."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from hvdrl.adapter import Adapter, Patches

# `import torchrl` loads few of these, and each takes a while. Our module, and its function, for each.
_PARTS = {
    "torchrl.collectors": "collectors.install",
    "torchrl.envs": "collectors.install_envs",
    "torchrl.modules.value_norm": "statistics.install_value_norms",
    "torchrl.objectives.ppo": "statistics.install_kl_penalty splitting.install_ppo",
    "torchrl.objectives.td3_bc": "splitting.install_td3_bc",
    "torchrl.data.replay_buffers": "splitting.install_buffers",
    "torchrl.record.loggers.csv": "trainer.install_csv_logger",
    "torchrl.trainers.trainers": "trainer.install",
}


class TorchRLAdapter(Adapter):
    """The entry point for TorchRL. Each part is patched once the script imports it."""

    requires = "torchrl>=0.15,<0.16"

    def install(self, patches: Patches) -> None:
        for name, parts in _PARTS.items():
            for part in parts.split():
                patches.when_imported(name, partial(_install_part, patches, part))

    def is_local(self, module: Any) -> bool:
        """Environments and transforms are modules, whose buffers hold such things as stacked frames."""
        envs = sys.modules.get("torchrl.envs")
        if not hasattr(envs, "ObservationNorm"):
            return False
        assert envs is not None
        return isinstance(module, (envs.EnvBase, envs.Transform)) and not isinstance(
            module, envs.ObservationNorm
        )


def _install_part(patches: Patches, part: str, library: ModuleType) -> None:
    module, _, function = part.partition(".")
    getattr(import_module(f"hvdrl.adapters.torchrl.{module}"), function)(patches, library)
