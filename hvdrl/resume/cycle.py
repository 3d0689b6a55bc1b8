"""An endless pass over a loader, whose position a checkpoint can hold."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from hvdrl.data.streams import Globals

T = TypeVar("T")


class Cycle(Iterator[T]):
    """The position is the random streams' state when the pass began, and how many batches it has given."""

    def __init__(self, loader: Iterable[T]) -> None:
        self._loader = loader
        self._batches: Iterator[T] | None = None
        self._start: Globals | None = None
        self._taken = 0

    def __next__(self) -> T:
        if self._batches is None and self._start is not None:
            self._catch_up(self._start)
        for _ in range(2):
            for batch in self._batches or ():
                self._taken += 1
                return batch
            self._start, self._taken = Globals.read(), 0
            self._batches = self._pass()
        raise ValueError("cycle() needs a loader that gives at least one batch each time it is iterated.")

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start and self._start.as_stored(), "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = None
        self._start, self._taken = state["start"] and Globals.from_stored(state["start"]), state["taken"]

    def _pass(self) -> Iterator[T]:
        yield from self._loader

    def _catch_up(self, start: Globals) -> None:
        now = Globals.read()
        start.write()
        self._batches = self._pass()
        for _ in islice(self._batches, self._taken):
            pass
        now.write()
