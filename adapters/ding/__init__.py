"""DI-engine's serial pipeline. Each rank runs as if alone, so none of its own distributed code is entered."""

from hvdrl.adapter import Adapter, Patches


class DingAdapter(Adapter):
    """The entry point for DI-engine."""

    requires = "DI-engine>=0.5.3,<0.6"

    def install(self, patches: Patches) -> None:
        from hvdrl.adapters.ding import experiment, workers
        from hvdrl.adapters.ding.learner import Learners

        experiment.install(patches)
        workers.install(patches)
        Learners(patches)
