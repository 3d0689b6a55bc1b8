"""Lightning, under both of its import names. Every `Trainer` gets hvdrl's strategy, whatever it asked for."""

from functools import partial
from importlib import import_module
from typing import ClassVar

import hvdrl
from hvdrl.adapter import Adapter, Patches


class LightningAdapter(Adapter):
    """The entry point for `lightning`."""

    requires = "lightning>=2.4,<2.7"
    package: ClassVar[str] = "lightning.pytorch"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.lightning import data, fabric, fitting, logs, strategy

        pl = import_module(self.package)
        logs.install(patches, pl)
        fitting.Fitting(patches, pl)
        if hvdrl.size() > 1:
            strategy.install(patches, pl)
            data.install(patches, pl)
            if self.package == LightningAdapter.package:
                fabric.install(patches, import_module("lightning.fabric"))
            patches.when_imported("torchmetrics", partial(strategy.sync_torchmetrics, patches))


class PytorchLightningAdapter(LightningAdapter):
    """The entry point for `pytorch_lightning`, which has its own copy of every class."""

    requires = "pytorch-lightning>=2.4,<2.7"
    package = "pytorch_lightning"


class FabricAdapter(Adapter):
    """The entry point for `lightning_fabric`, the copy of Fabric that can be imported by itself."""

    def install(self, patches: Patches) -> None:
        if hvdrl.size() > 1:
            from hvdrl.adapters.lightning import fabric

            fabric.install(patches, import_module("lightning_fabric"))
