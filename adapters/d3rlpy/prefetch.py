"""Gathers the next batch into pinned memory while the GPU trains on this one."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from d3rlpy.dataset import TransitionMiniBatch

from hvdrl.adapter import prepare_thread
from hvdrl.adapters.d3rlpy.sampler import Sampler

_LEAST_BYTES = 1 << 20  # A smaller batch is mostly Python's work, for which a second thread only competes.


def gains(sampler: Sampler, size: int, device: str) -> bool:
    """A CPU rank has no core to spare, and nothing to upload."""
    return torch.device(device).type == "cuda" and size * sampler.observation_bytes >= _LEAST_BYTES


class Prefetcher:
    """Gives the batches of its sampler, and leaves NumPy's global stream as that would.

    The next indices are foreseen from a copy of the stream. If the script draws from it meanwhile, the real
    indices differ, and the batch is gathered anew.
    """

    def __init__(self, sampler: Sampler, device: str) -> None:
        self._sampler = sampler
        self._empty = _pinned if torch.device(device).type == "cuda" else None
        # Its thread ends once this object is freed.
        self._worker = ThreadPoolExecutor(1, "hvdrl-prefetch", prepare_thread, (torch.device(device),))
        self._foreseen: np.ndarray | None = None
        self._next: Future[TransitionMiniBatch] | None = None

    def sample(self, size: int) -> TransitionMiniBatch:
        sampler = self._sampler
        indices = sampler.draw(size)
        as_foreseen = self._foreseen is None or np.array_equal(indices, self._foreseen)
        batch = self._next.result() if self._next and as_foreseen else sampler.batch(indices, self._empty)
        self._foreseen = sampler.draw(size, copy.deepcopy(np.random.mtrand._rand))
        # Not after a miss, or a script that draws at every step would have each batch gathered twice.
        self._next = self._worker.submit(sampler.batch, self._foreseen, self._empty) if as_foreseen else None
        return batch

    def forget(self) -> None:
        """The data may have changed since the next batch was gathered."""
        self._foreseen = self._next = None


def _pinned(shape: tuple[int, ...]) -> np.ndarray:
    """CUDA knows pinned memory by its address, so d3rlpy's own upload of this array needs no staging copy."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True).numpy()
