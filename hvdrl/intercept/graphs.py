"""Follows CUDA graphs, which repeat their work without Python and so without any hook.

Every way to use one ends in `torch.cuda.CUDAGraph`: `torch.cuda.graph`, `make_graphed_callables`,
`torch.compile`, and the wrappers of tensordict and d3rlpy.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from hvdrl.base.frames import call_site
from hvdrl.base.patches import Patches
from hvdrl.comm import process_group
from hvdrl.errors import UnsupportedError
from hvdrl.sync.capture import Capture
from hvdrl.sync.reducer import Reducer

Replaying = Callable[[Capture], AbstractContextManager[None]]

# A graph outlasts the job that captured it, and may be replayed in a later one.
_captures: weakref.WeakKeyDictionary[Any, Capture] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
_followers: list[Patches] = []


class Graphs:
    """Tells the reducer when a capture begins and ends, and the engine when a graph with sums is replayed."""

    def __init__(self, patches: Patches, reducer: Reducer, replaying: Replaying) -> None:
        """`replaying` surrounds each replay of a graph that holds sums."""
        self._reducer = reducer
        self._replaying = replaying
        uncompiled = torch.compiler.disable
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", uncompiled(self._begin))
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", uncompiled(self._end))
        patches.wrap(torch.cuda.CUDAGraph, "replay", uncompiled(self._replay))
        _followers.append(patches)
        patches.on_undo(lambda: _followers.remove(patches))

    def _begin(self, original: Callable[..., None], graph: Any, /, *args: Any, **kwargs: Any) -> None:
        _captures.pop(graph, None)
        call = inspect.signature(original).bind(graph, *args, **kwargs)
        if call.arguments.get("capture_error_mode", "global") == "global":
            # Or any CUDA call in the threads of Horovod and NCCL would spoil the capture.
            call.arguments["capture_error_mode"] = "thread_local"
        self._reducer.prepare_capture()
        original(*call.args, **call.kwargs)
        self._reducer.begin_capture()

    def _end(self, original: Callable[..., None], graph: Any) -> None:
        capture = self._reducer.end_capture()
        original(graph)
        if capture and capture.sums:
            capture.name = f"CUDA graph {next(_numbers)}"
            _captures[graph] = capture
            if graph not in process_group.graphs:
                process_group.graphs.add(graph)
                graph.__class__ = _guarded(graph.__class__)

    def _replay(self, original: Callable[..., None], graph: Any) -> None:
        # A replay writes gradients behind the back of their version counters.
        self._reducer.doubt_all()
        capture = _captures.get(graph)
        if capture is None:
            return original(graph)
        with self._replaying(capture):
            return original(graph)


@functools.cache
def _guarded(kind: Any) -> Any:
    """The class of a graph that holds sums. Its check stays when the job's patches are paused or gone."""

    class CUDAGraph(kind):
        def replay(self) -> None:
            if self in _captures and not any(patches.active for patches in _followers):
                raise UnsupportedError(
                    f"{call_site()}: this CUDA graph averages gradients over all ranks, so it cannot be replayed "
                    "outside an hvdrl job or in a function for one rank. Capture another graph for this use."
                )
            super().replay()

    return CUDAGraph
