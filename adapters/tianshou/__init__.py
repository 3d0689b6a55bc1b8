"""Tianshou's on-policy, off-policy and offline trainers."""

from hvdrl.adapter import Adapter, Patches


class TianshouAdapter(Adapter):
    """The entry point for Tianshou."""

    requires = "tianshou>=2.1,<2.2"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.tianshou import data, replay, trainers

        trainers.Trainers(patches)
        data.install(patches)
        replay.install(patches)
