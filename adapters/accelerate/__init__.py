"""Accelerate: each rank is an `Accelerator` of one process, and hvdrl averages the gradients."""

import os
from collections.abc import Callable
from typing import Any

import hvdrl
from hvdrl.adapter import Adapter, Patches, Session

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "WORLD_SIZE")


class AccelerateAdapter(Adapter):
    """The entry point for Accelerate."""

    requires = "accelerate>=1.0,<2"

    def install(self, patches: Patches) -> None:
        if hvdrl.size() > 1:
            from accelerate.state import PartialState

            patches.wrap(PartialState, "__init__", _build_alone)


def _build_alone(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """It would take MPI's variables as an order to start a process group, and then wrap modules in DDP."""
    hidden = Patches()
    hidden.set_variables({name: "1" for name in _SIZES if name in os.environ})
    try:
        original(*args, **kwargs)
    finally:
        hidden.undo()
    Session.current().record.note("Accelerate", "each rank is an Accelerator of one process")
