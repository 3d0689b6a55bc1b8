"""RLlib: one `Algorithm` per rank, each with a Ray of its own. hvdrl averages the `Learner`'s gradients."""

from importlib import import_module

from hvdrl.adapter import Adapter, Patches


class RllibAdapter(Adapter):
    """The entry point for Ray. RLlib's own patches wait until it is imported."""

    requires = "ray>=2.61,<2.62"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.rllib import local_ray

        local_ray.install(patches)
        patches.when_imported(
            "ray.rllib", lambda _: import_module("hvdrl.adapters.rllib.algorithms").install(patches)
        )
