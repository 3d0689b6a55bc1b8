"""The exceptions and the warning that hvdrl raises."""


class HvdrlError(RuntimeError):
    """Base class of hvdrl's own errors."""


class SetupError(HvdrlError):
    """Something that the job needs is missing, or is the wrong version."""


class UnsupportedError(HvdrlError):
    """The code uses a feature under which the ranks would not train one model."""


class SyncError(HvdrlError):
    """The ranks disagree: on what to do next, on their data or on their tensors."""


class RankFailedError(HvdrlError):
    """Another rank failed, so this one cannot go on."""


class HvdrlWarning(UserWarning):
    """The job goes on, but perhaps not as its author meant."""
