"""Draws a whole batch with one index draw and one gather per array, as d3rlpy's pickers would pick it."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from d3rlpy.dataset import (
    BasicTransitionPicker,
    FrameStackTransitionPicker,
    MultiStepTransitionPicker,
    ReplayBuffer,
    Transition,
    TransitionMiniBatch,
)

from hvdrl.adapters.d3rlpy.columns import Column, Empty
from hvdrl.adapters.d3rlpy.shard import Shard

_PICKERS = (BasicTransitionPicker, MultiStepTransitionPicker, FrameStackTransitionPicker)


def samples_as_stock(dataset: ReplayBuffer) -> bool:
    """Whether the dataset uses d3rlpy's own sampling methods, and none of a subclass's."""
    names = ("sample_transition", "sample_transition_batch")
    return all(
        getattr(type(dataset), n) is getattr(ReplayBuffer, n) and n not in vars(dataset) for n in names
    )


def vectorised(dataset: Any, editable: bool = False) -> "Sampler | None":
    """None for a dataset whose batches only its own code can make."""
    shard: Shard = dataset.buffer
    if not shard.spans or not samples_as_stock(dataset) or type(dataset.transition_picker) not in _PICKERS:
        return None
    for arrays in zip(*(_arrays(span.episode) for span in shard.spans), strict=True):
        forms = {
            (array.shape[1:], array.dtype) if isinstance(array, np.ndarray) else None for array in arrays
        }
        if len(forms) > 1 or None in forms or arrays[0].ndim < 2:
            return None
    return Sampler(shard, dataset.transition_picker, editable)


def _arrays(episode: Any) -> list[Any]:
    observations = episode.observations
    return [
        episode.actions,
        episode.rewards,
        *([observations] if isinstance(observations, np.ndarray) else observations),
    ]


class Sampler:
    """Gives the batches that d3rlpy would, from the same random numbers."""

    def __init__(self, shard: Shard, picker: Any, editable: bool = False) -> None:
        self._picker = picker
        self._episodes = episodes = shard.episodes
        self._ends = np.array(shard.ends)
        self._shifts = np.array([span.stop for span in shard.spans]) - self._ends
        self._sizes = np.array([episode.size() for episode in episodes])
        self._terminated = np.array([bool(episode.terminated) for episode in episodes])
        self._is_tuple = not isinstance(episodes[0].observations, np.ndarray)
        columns = [Column(arrays, editable) for arrays in zip(*map(_arrays, episodes), strict=True)]
        self._actions, self._rewards, *self._observations = columns
        self._frames = picker._n_frames if type(picker) is FrameStackTransitionPicker else 0

    @property
    def observation_bytes(self) -> int:
        """Of one transition in a batch, which holds two observations as float32."""
        return 2 * 4 * (self._frames or 1) * sum(math.prod(column.shape) for column in self._observations)

    def sample(self, size: int) -> TransitionMiniBatch:
        return self.batch(self.draw(size))

    def draw(self, size: int, stream: Any = np.random) -> np.ndarray:
        """The indices that `size` calls to d3rlpy's `sample_transition` would draw."""
        return stream.randint(self._ends[-1], size=size)

    def batch(self, indices: np.ndarray, empty: Empty | None = None) -> TransitionMiniBatch:
        """`empty` allocates the observations' arrays."""
        episodes = self._ends.searchsorted(indices, side="right")
        rows = indices + self._shifts[episodes]
        sizes, terminated = self._sizes[episodes], self._terminated[episodes]
        if type(self._picker) is MultiStepTransitionPicker:
            following = np.minimum(rows + self._picker._n_steps, sizes - 1 + terminated)
            rewards = self._discounted(episodes, rows, following - rows)
        else:
            following = rows + 1
            rewards = self._rewards.take(episodes, rows)
        terminals = following == sizes
        ahead = np.minimum(following, sizes - 1)
        next_observations = self._observe(episodes, ahead, empty)
        next_actions = self._actions.take(episodes, ahead)
        if terminals.any():
            for array in (next_actions, *next_observations):
                array[terminals] = 0
        observations = self._observe(episodes, rows, empty)
        return TransitionMiniBatch(
            observations=observations if self._is_tuple else observations[0],
            actions=self._actions.take(episodes, rows),
            rewards=rewards,
            next_observations=next_observations if self._is_tuple else next_observations[0],
            next_actions=next_actions,
            terminals=terminals.astype(np.float32)[:, None],
            intervals=(following - rows).astype(np.float32)[:, None],
            transitions=_Transitions(self._picker, self._episodes, episodes, rows),
        )

    def _observe(self, episodes: np.ndarray, rows: np.ndarray, empty: Empty | None) -> list[np.ndarray]:
        if not self._frames:
            return [column.take(episodes, rows, empty=empty) for column in self._observations]
        recent = (rows[:, None] + np.arange(1 - self._frames, 1)).ravel()
        stacks = []
        for column in self._observations:
            frames = column.take(episodes.repeat(self._frames), np.maximum(recent, 0), empty=empty)
            frames[recent < 0] = 0
            stacks.append(frames.reshape(len(rows), -1, *frames.shape[2:]))
        return stacks

    def _discounted(self, episodes: np.ndarray, rows: np.ndarray, intervals: np.ndarray) -> np.ndarray:
        """One interval at a time, so that each sum adds the same terms in d3rlpy's order."""
        returns = np.empty((len(rows), *self._rewards.shape), dtype=np.float32)
        for interval in np.unique(intervals):
            chosen, steps = intervals == interval, np.arange(interval)
            window = (rows[chosen][:, None] + steps).ravel()
            rewards = self._rewards.take(episodes[chosen].repeat(interval), window, np.float64)
            weighted = (
                rewards.reshape(-1, interval, *self._rewards.shape) * (self._picker._gamma**steps)[:, None]
            )
            returns[chosen] = weighted.sum(axis=1)
        return returns


class _Transitions(Sequence[Transition]):
    """`batch.transitions`, picked only if an algorithm reads them."""

    def __init__(self, picker: Any, episodes: list[Any], numbers: np.ndarray, rows: np.ndarray) -> None:
        self._picker, self._episodes, self._numbers, self._rows = picker, episodes, numbers, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Transition: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Transition]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        return self._picker(self._episodes[self._numbers[index]], int(self._rows[index]))
