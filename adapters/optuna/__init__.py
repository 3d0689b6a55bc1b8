"""Optuna: one study, whose trials all ranks train together. Only rank 0 samples, prunes and writes to the storage."""

import hvdrl
from hvdrl.adapter import Adapter, Patches


class OptunaAdapter(Adapter):
    """The entry point for Optuna."""

    requires = "optuna>=4.0,<5.2"

    def install(self, patches: Patches) -> None:
        if hvdrl.size() > 1:
            from hvdrl.adapters.optuna import storages, trials
            from hvdrl.adapters.optuna.mirrors import Mirrors

            mirrors = Mirrors()
            storages.install(patches, mirrors)
            trials.Trials(patches, mirrors)
