"""Tianshou's on-policy, off-policy and offline trainers."""

from hvdrl.plugins.adapter import Adapter
from hvdrl.plugins.patches import Patches


class TianshouAdapter(Adapter):
    requires = "tianshou>=2.1,<2.2"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.tianshou import data, trainers

        trainers.Trainers(patches)
        data.install(patches)
