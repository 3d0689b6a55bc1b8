"""What a rank's child processes do: they go apart when it does, and refuse to train.

A spawned child imports this before its script, so nothing here imports torch until it is needed.
"""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from hvdrl.base.imports import namespaces
from hvdrl.base.patches import Patches
from hvdrl.base.state import JobState
from hvdrl.errors import UnsupportedError
from hvdrl.host import link as links
from hvdrl.host.link import CHILD_STEPPED, Link
from hvdrl.host.workers import OnArrival, Workers
from hvdrl.intercept.spawning import send_to_spawned

_REFUSAL = (
    "An optimizer stepped in a child process of a rank. hvdrl averages gradients only in the ranks' own processes, "
    "so each rank would train another model. Train in the main process, and let the ranks take the children's "
    "place. If the child's model is meant to be its own, pass it to hvdrl.local() there."
)


def install(patches: Patches, rank: int, state: JobState, workers: Workers) -> Callable[[Any], None]:
    """For the children that are started from now on. Returns a function for an older vector environment's."""
    link = links.own()

    def fork(original: Callable[[], int]) -> int:
        may_train, partings = state.suspended, link.partings
        pid = original()
        if pid == 0 and os.getppid() == link.pid:
            _follow(link, rank, partings, may_train)
        return pid

    def reach(envs: Any) -> None:
        if rank:
            workers.run(envs, partial(_follow_late, link, rank))

    patches.wrap(os, "fork", fork)
    # A spawned child starts from the script's own seeds, so in a training it is one parting behind.
    send_to_spawned(
        patches,
        "follow",
        lambda: OnArrival(_follow, link, rank, link.partings - state.training, state.suspended),
    )
    if threading.current_thread() is threading.main_thread():
        _listen(patches, link)
    return reach


def know_vector_environments(patches: Patches, workers: Workers) -> None:
    """Those of Gymnasium and Gym that have worker processes."""

    def call(envs: Any, name: Any) -> Any:
        return None if envs.closed or envs._state.name != "DEFAULT" else envs.call(name)

    def add_kind(module: ModuleType) -> None:
        if hasattr(module.AsyncVectorEnv, "call"):
            workers.add_kind(module.AsyncVectorEnv, call)

    for library in ("gymnasium", "gym"):
        patches.when_imported(f"{library}.vector.async_vector_env", add_kind)


def _listen(patches: Patches, link: Link) -> None:
    """A script rarely looks at its child's exit code, and may be waiting for its answer."""

    def refuse(number: int, frame: object) -> None:
        if link.listening:
            link.listening = False
            raise UnsupportedError(_REFUSAL)

    # It stays after the job, since a signal that is under way would end the process.
    signal.signal(CHILD_STEPPED, refuse)
    link.listening = True
    patches.on_undo(lambda: setattr(link, "listening", False))


class _Follower:
    """Lives in the child, until it exits."""

    current: "_Follower | None" = None

    def __init__(self, link: Link, rank: int, seen: int, may_train: bool) -> None:
        self._link, self._rank, self._seen = link, rank, seen
        patches = Patches()
        if rank:
            patches.wrap(Connection, "recv", self._receive)
            patches.wrap(Connection, "recv_bytes", self._receive)
        if not may_train:
            patches.when_imported(
                "torch.optim.optimizer", lambda m: m.register_optimizer_step_pre_hook(self._refuse)
            )

    def catch_up(self) -> None:
        if self._seen != self._link.partings:
            from hvdrl.data import seeds, streams
            from hvdrl.sync import walk

            self._seen = self._link.partings
            # A search of the heap would make a forked child copy all of it.
            held = [value for names in namespaces()[1] for value in list(names.values())]
            found = streams.among([*held, *walk.visit(walk.stack_roots()).values()])
            found += [*streams.global_streams(gpu=False), *seeds.ledger.known()]
            for stream in {id(stream): stream for stream in found}.values():
                if str(getattr(stream, "device", "cpu")) == "cpu":
                    streams.fork(stream, self._rank)

    def _receive(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before the child acts on a message, which it may have been waiting for since before the parting."""
        message = original(*args, **kwargs)
        self.catch_up()
        return message

    def _refuse(self, optimizer: Any, *arguments: Any) -> None:
        from hvdrl.sync import local

        if not local.trains_alone(optimizer):
            if self._link.listening:
                os.kill(self._link.pid, CHILD_STEPPED)
            raise UnsupportedError(_REFUSAL)


def _follow(link: Link, rank: int, seen: int, may_train: bool) -> None:
    _Follower.current = _Follower.current or _Follower(link, rank, seen, may_train)


def _follow_late(link: Link, rank: int, env: object) -> None:
    """In a worker that may be older than the job."""
    _follow(link, rank, link.partings - 1, True)
