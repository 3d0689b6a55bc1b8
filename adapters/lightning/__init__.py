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
        from hvdrl.adapters.lightning import data, fitting, logs, strategy

        pl = import_module(self.package)
        logs.install(patches, pl)
        fitting.Fitting(patches, pl)
        if hvdrl.size() > 1:
            strategy.install(patches, pl)
            data.install(patches, pl)
            patches.when_imported("torchmetrics", partial(strategy.sync_torchmetrics, patches, pl))


class PytorchLightningAdapter(LightningAdapter):
    """The entry point for `pytorch_lightning`, which has its own copy of every class."""

    requires = "pytorch-lightning>=2.4,<2.7"
    package = "pytorch_lightning"
