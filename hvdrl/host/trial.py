"""What a sweep tells each of its trials' processes, on whichever host they are."""

import base64
import functools
import json
import os
from typing import NamedTuple

VARIABLE = "_HVDRL_TRIAL"
WORDS = "_HVDRL_WORDS"
"""The arguments of a trial's `hvdrl`. On its command line, every user of the host could read them."""


class Trial(NamedTuple):
    """One launch of a sweep."""

    files: str
    """The folder that it works in."""
    source: str
    """The folder in which the sweep was started."""
    params: dict[str, str]
    tags: dict[str, str]
    seed: int | None = None
    """Set only for a script that takes no seed itself."""
    gpus: list[int] | None = None
    """Its places among the GPUs that its host shows."""

    def variables(self) -> dict[str, str]:
        """As one plain word, which no launcher or shell will reinterpret."""
        return {VARIABLE: base64.b32encode(json.dumps(self).encode()).decode()}


@functools.cache
def current() -> Trial | None:
    """The trial that this process is a part of, if any."""
    word = os.environ.get(VARIABLE)
    return Trial(*json.loads(base64.b32decode(word))) if word else None


def has_gpus() -> bool:
    """Without loading torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def take_gpus(places: list[int]) -> None:
    """Hide the others. It has to come before CUDA starts."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",")[place].strip() if visible else str(place) for place in places)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)
