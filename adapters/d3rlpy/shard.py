"""A d3rlpy buffer over some of another buffer's episodes. It copies no data."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple


class Span(NamedTuple):
    """The transitions of an episode that are in a buffer. A FIFO buffer may have dropped the first."""

    episode: Any
    start: int
    stop: int

    @property
    def transitions(self) -> int:
        return self.stop - self.start


class Shard:
    """The chosen episodes of `source`, and whatever is added to it later."""

    def __init__(self, source: Any, spans: list[Span], chosen: Sequence[int]) -> None:
        self._source = source
        own = set(chosen)
        self._foreign = {id(span.episode): span.episode for n, span in enumerate(spans) if n not in own}
        self._seen = self._source_state()
        self._version = 0
        self._set([spans[index] for index in chosen])

    @staticmethod
    def spans_of(buffer: Any) -> list[Span]:
        spans: list[Span] = []
        current, start, stop = None, 0, 0
        for episode, index in buffer._transitions:  # Not by index, which is slow in a FIFO buffer's deque.
            if episode is not current or index != stop:
                spans.append(Span(current, start, stop))
                current, start = episode, index
            stop = index + 1
        return [*spans, Span(current, start, stop)][1:]

    def refresh(self) -> int:
        """Take in what a callback has added to the source since. Returns a number that changes with it."""
        state = self._source_state()
        if state[0] != self._seen[0] or state[1] is not self._seen[1]:
            self._seen = state
            self._version += 1
            self._set([span for span in self.spans_of(self._source) if id(span.episode) not in self._foreign])
        return self._version

    @property
    def episodes(self) -> list[Any]:
        return [span.episode for span in self.spans]

    @property
    def transition_count(self) -> int:
        self.refresh()
        return self.ends[-1]

    def append(self, episode: Any, index: int) -> None:
        self._source.append(episode, index)

    def __len__(self) -> int:
        return self.transition_count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        number = bisect_right(self.ends, index)
        span = self.spans[number]
        return span.episode, span.stop - (self.ends[number] - index)

    def _set(self, spans: list[Span]) -> None:
        self.spans = spans
        self.ends = list(accumulate(span.transitions for span in spans)) or [0]

    def _source_state(self) -> tuple[int, Any]:
        count = self._source.transition_count
        return count, self._source[count - 1] if count else None
