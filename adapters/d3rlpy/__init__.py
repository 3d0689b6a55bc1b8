"""d3rlpy: offline on sharded data and online on each rank's own, with one log folder and one MLflow run."""

from typing import Any

import torch

from hvdrl.adapter import Adapter, Patches


class D3rlpyAdapter(Adapter):
    """The entry point for d3rlpy."""

    requires = "d3rlpy>=2.6,<2.9"

    def modules(self, agent: Any) -> list[torch.nn.Module]:
        impl = getattr(agent, "impl", None)
        return list(impl.modules.get_torch_modules().values()) if impl else []

    def install(self, patches: Patches) -> None:
        # Imported here, after the version check, because they import d3rlpy's inner modules.
        from hvdrl.adapters.d3rlpy import fitting, learnable, online, replay
        from hvdrl.adapters.d3rlpy.logs import Logs

        logs = Logs(patches)
        learnable.install(patches)
        fitting.install(patches, logs)
        online.install(patches, logs)
        replay.install(patches)
