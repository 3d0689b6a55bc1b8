"""Lightning, under both of its import names. Every `Trainer` gets hvdrl's strategy, whatever it asked for."""

from functools import partial
from importlib import import_module
from typing import ClassVar

from hvdrl.adapter import Adapter, Patches


class LightningAdapter(Adapter):
    requires = "lightning>=2.6,<2.7"
    package: ClassVar[str] = "lightning.pytorch"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.lightning import data, fitting, logs, strategy

        pl = import_module(self.package)
        logs.install(patches, pl)
        fitting.Fitting(patches, pl)
        if self.session.distributed:
            strategy.install(patches, pl)
            data.install(patches, pl)
            patches.when_imported("torchmetrics", partial(strategy.sync_torchmetrics, patches))


class PytorchLightningAdapter(LightningAdapter):
    requires = "pytorch-lightning>=2.6,<2.7"
    package = "pytorch_lightning"
