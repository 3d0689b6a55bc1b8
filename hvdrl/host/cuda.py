"""What follows from a GPU running behind its host, and from CUDA graphs recording work for later."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_CAPTURE_MODE_RELAXED = 2


def is_queued(tensor: torch.Tensor) -> bool:
    """Whether work on it is only queued, so that reading a value would stop the host.

    Every such branch asks here, which lets the tests take it with CPU tensors.
    """
    return not tensor.is_cpu


def marker(device: torch.device) -> Callable[[], bool]:
    """Tells, in any thread and without waiting, whether the work that is queued by now is done."""
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))

    def is_done() -> bool:
        prepare_thread(device)
        return bool(event.query())

    return is_done


def current_stream(device: torch.device) -> object:
    """The one on which this thread queues its work. None on a CPU."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def prepare_thread(device: torch.device) -> None:
    """A new thread starts on the first GPU, and its CUDA calls would spoil another thread's capture."""
    if device.type == "cuda":
        _swap_capture_mode(_CAPTURE_MODE_RELAXED)
        torch.cuda.set_device(device)


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's work on the device is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """For tensors that last. Inside a capture they would be part of the graph, and be reset by each replay."""
    if not is_capturing(device):
        yield
        return
    stream, mode = torch.cuda.default_stream(device), _swap_capture_mode(_CAPTURE_MODE_RELAXED)
    try:
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
    finally:
        _swap_capture_mode(mode)


def _swap_capture_mode(mode: int) -> int:
    """Says which calls this thread may make during a capture. Returns the mode that it had."""
    value = ctypes.c_int(mode)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(value))
    return value.value


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_capturing_now() -> bool:
    """Whether this thread is capturing a CUDA graph, when no generator's state may be set."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
