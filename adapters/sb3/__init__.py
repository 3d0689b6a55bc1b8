"""Stable-Baselines3, sb3-contrib and the RL Zoo. Nothing is stored on a model, which `save` pickles whole."""

from hvdrl.adapter import Adapter, Patches


class Sb3Adapter(Adapter):
    """The entry point for Stable-Baselines3."""

    requires = "stable-baselines3>=2.7,<2.10"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.sb3 import envs, evaluation, learning, monitors, outputs, replay

        learning.Learning(patches)
        evaluation.install(patches)
        outputs.install(patches)
        envs.install(patches)
        monitors.install(patches)
        replay.install(patches)
