"""Saves and restores the environment in a worker process of a vector environment. All of this runs there."""

import os
from typing import Any

from hvdrl.data import streams
from hvdrl.resume import blocks, codes
from hvdrl.resume.baseline import Baseline
from hvdrl.resume.changes import Changes
from hvdrl.resume.decoder import Source
from hvdrl.resume.restoring import Restoring
from hvdrl.resume.variables import Variables

_baselines: list[Baseline] = []


def begin(env: Any) -> int:
    """Returns what tells this worker from the others. A module's globals are the parent's, and are left alone."""
    roots = {"env": env, "streams": streams.global_streams(gpu=False)}
    _baselines[:] = [Baseline([roots], lambda thing: isinstance(thing, Variables))]
    return os.getpid()


def read(env: Any) -> tuple[bytes, bool]:
    """Its changes, and whether they are all of its state."""
    found = Changes(_baselines[0], None)
    return codes.dumps(found.as_stored()), not (found.lost or found.problems)


def write(
    states: dict[int, bytes], path: str, trusted: bool, fork_as: int | None, env: Any
) -> Exception | None:
    """An error is returned, since the parent would only see that the worker has gone."""
    restoring = Restoring(
        _baselines[0], codes.loads(states[os.getpid()]), Source(path, blocks.Stored(), trusted)
    )
    try:
        restoring.apply()
    except Exception as error:
        return error
    if fork_as is not None:
        restoring.fork(fork_as)
    return None
