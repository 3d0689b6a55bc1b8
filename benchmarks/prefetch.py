"""What prefetching gains on batches of images. Without a GPU, a sleep stands in for its step."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import d3rlpy
import numpy as np
import torch

from hvdrl.adapters.d3rlpy.prefetch import Prefetcher
from hvdrl.adapters.d3rlpy.sampler import Sampler
from hvdrl.adapters.d3rlpy.shard import Shard
from hvdrl.benchmarks import tables

BATCH, STEPS, SLEEP = 32, 30, 0.01


def run(ranks: int, rounds: int, plots: Path | None) -> None:
    """In this process alone, since no rank waits for another to sample."""
    data = _dataset()
    spans = Shard.spans_of(data.buffer)
    sampler = Sampler(Shard(data.buffer, spans, range(len(spans))), data.transition_picker)
    device = "cuda:0" if torch.cuda.is_available() else "cpu:0"
    algo = d3rlpy.algos.DQNConfig(batch_size=BATCH).create(device=device)
    algo.build_with_dataset(data)
    update = algo.update if device != "cpu:0" else lambda batch: time.sleep(SLEEP)
    contenders: dict[str, Callable[[int], Any]] = {
        "prefetched": Prefetcher(sampler, device).sample,
        "vectorised": sampler.sample,
        "d3rlpy's own": data.sample_transition_batch,
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            for _ in range(STEPS):
                update(contenders[name](BATCH))
            seconds[name].append((time.perf_counter() - start) / STEPS)
    warm = {name: np.array(values[1:]) for name, values in seconds.items()}
    rows = [
        [name, tables.spread(1000 * values, 1), tables.spread(values / warm["prefetched"])]
        for name, values in warm.items()
    ]
    step = (
        f"a sleep of {1000 * SLEEP:g} ms" if device == "cpu:0" else f"DQN on {torch.cuda.get_device_name()}"
    )
    tables.show(
        f"{BATCH} stacks of four 84 x 84 frames, then {step}", ["", "ms", "prefetched against it"], rows
    )


def _dataset(length: int = 500) -> d3rlpy.dataset.ReplayBuffer:
    rng = np.random.default_rng(0)
    episodes = [
        d3rlpy.dataset.Episode(
            rng.integers(255, size=(length, 1, 84, 84), dtype=np.uint8),
            rng.integers(4, size=(length, 1)),
            rng.random((length, 1), dtype=np.float32),
            True,
        )
        for _ in range(40)
    ]
    picker = d3rlpy.dataset.FrameStackTransitionPicker(n_frames=4)
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes, transition_picker=picker)
