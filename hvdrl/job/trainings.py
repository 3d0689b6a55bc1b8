"""Decides when a training starts and ends, and so whether the ranks are apart or together.

An adapter's training call, `hvdrl.training()` and a decorated function say where they end, and there the ranks meet
and take rank 0's random streams. A plain loop does not say. Its end is noticed at the next draw, seed, module or
loader, which may come on one rank only. So the ranks do not meet there: they rewind their streams, and meet when the
next optimizer is built.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log
from hvdrl.base.source import guarded_by_rank
from hvdrl.base.state import JobState
from hvdrl.data import extent
from hvdrl.data.extent import Extent, Stack
from hvdrl.data.seeds import Seeds
from hvdrl.host import cuda

_REMEMBERED, _PLACES = 64, 4096
_TRIES = 3  # Steps at which an optimizer's loop is looked for.


class Effects(NamedTuple):
    """What the rest of the job does at these points."""

    part: Callable[[bool], None]
    """Its argument says whether the script may have made new things since the ranks last parted."""
    restart: Callable[[], None]
    """The ranks have parted only at a step, and so have drawn its samples together."""
    meet: Callable[[str, bool], None]
    """A collective, with its purpose, and whether to wait for ranks that are still training."""
    settle: Callable[[], None]
    """A collective, at an end that is no guess."""


class _Origin:
    """Where an optimizer was built, and what is known of its loop."""

    def __init__(self, built: Stack | None) -> None:
        self.built = built
        self.continues = False
        """Whether it takes up parameters as the last training left them."""
        self.training = -1
        self.tries = 0
        self.last_step: Stack = ()


class Trainings:
    """Owns `JobState.training`."""

    def __init__(self, state: JobState, seeds: Seeds, effects: Effects, outside: Stack) -> None:
        """`outside` is the code around the job, whose loops are none of its trainings."""
        self.count = 0
        """How many times the ranks have parted."""
        self._state = state
        self._seeds = seeds
        self._effects = effects
        self._outside = outside
        self._calls = 0
        self._holding = False
        self._due = False  # A training started while the ranks were lent rank 0's streams.
        self._stepped = False
        self._last_stepped = 0  # The number of the latest training that has had a step.
        self._loop: Extent | None = None
        self._updates: Extent | None = None  # The innermost loop of steps.
        self._left: Extent | None = None  # The last loop that was left, unless the script has seeded since.
        self._unmet = False  # Whether a training has ended since the ranks last met.
        self._no_second_phase: set[Hashable] = set()
        self._too_narrow: set[Stack] = set()
        self._origins: weakref.WeakKeyDictionary[Optimizer, _Origin] = weakref.WeakKeyDictionary()
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def notice(self) -> None:
        """Called wherever it matters whether the ranks are apart."""
        loop = self._loop
        unsure = loop.is_left() if loop else self._left and not self._state.training
        if not unsure or self._calls or self._seeds.lent or self._state.suspended or cuda.is_capturing_now():
            return
        if loop:
            self._guess_end(f"the code has left the loop at {loop}")
            self._left = loop
            self._no_second_phase.clear()
        if self._left and not self._holding and (place := extent.place()) not in self._no_second_phase:
            self._look_for_second_phase(self._left, place)

    def start(self, search: bool = True) -> None:
        """From here on each rank draws its own random numbers."""
        if self._holding or not self._state.distributed:
            return
        self.notice()
        if self._seeds.lent:
            self._due = True
        elif self._state.training:
            self._seeds.end_pause()
        else:
            log.debug("seeds: training starts at %s, and each rank draws its own numbers", call_site())
            self._state.training, self._due = True, False
            self.count += 1
            self._effects.part(search)

    def end(self) -> None:
        """A collective. The ranks come together, unless this code is part of a larger training."""
        if self._calls or not self._state.distributed or (self._loop and self._loop.is_in_a_turn()):
            return
        self._effects.meet("end a training", True)
        self._effects.settle()
        self._seeds.reunite()
        self._close(f"its call returns at {call_site()}")
        self._unmet, self._left = False, None

    def finish(self) -> None:
        """A collective, at the end of the job. The code after it draws alike."""
        self._seeds.reunite()
        self._close("the job ends")

    def meet(self) -> None:
        """A collective, before a model is shared. A rank whose last training is over waits here for the others."""
        self.notice()
        self._effects.meet("distribute a new model or optimizer", self._unmet)
        self._unmet = False

    @contextmanager
    def call(self) -> Iterator[None]:
        """Around code that is one training. Nothing inside is guessed to end it."""
        self.notice()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
        self.end()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, an optimizer that is built does not start the training."""
        before, self._holding = self._holding, True
        try:
            yield
        finally:
            self._holding = before

    @contextmanager
    def same_random(self) -> Iterator[None]:
        """A collective. A training that starts inside parts the ranks afterwards."""
        self.notice()
        with self._seeds.shared():
            yield
        if self._due:
            self.start()

    def seeding(self) -> None:
        """The script is about to seed a global stream, as each turn of a loop over seeds does first."""
        self.notice()
        if self._calls or self._seeds.lent or self._state.suspended:
            return
        self._left = None
        if not self._stepped or (self._updates and self._is_innermost(self._updates)):
            return
        if self._loop or guarded_by_rank():
            log.debug("seeds: the seeds given at %s hold for all ranks until the next step", call_site())
            self._seeds.pause()
        else:
            self._guess_end(f"the script seeds again at {call_site()}")

    def start_with(self, optimizers: list[Optimizer]) -> None:
        """One that hvdrl has not seen being built is older than the job, and so than all of its loops."""
        origins = [self._origins.setdefault(optimizer, _Origin(())) for optimizer in optimizers]
        self.start(search=not any(origin.training >= 0 for origin in origins))

    def built(self, optimizer: Optimizer) -> None:
        origin = self._origins[optimizer] = _Origin(extent.here())
        if (param := _first(optimizer)) is not None and id(param) in self._versions:
            ref, version = self._versions[id(param)]
            origin.continues = ref() is param and version == param._version
        self.start(search=not origin.continues)

    def stepping(self, optimizer: Optimizer) -> None:
        origin = self._origins.get(optimizer) or self._origins.setdefault(optimizer, _Origin(None))
        self.notice()
        if not self._seeds.apart:
            self._effects.restart()
            self.start(search=origin.training < 0)
        self._stepped = True
        if origin.training != self.count:
            origin.continues = origin.continues or origin.training == self._last_stepped
            origin.training, origin.tries = self.count, _TRIES
        if self._last_stepped != self.count:
            self._last_stepped = self.count
            self._versions.clear()
        if origin.tries and not self._calls:
            self._find_loop(origin)

    def note_earlier_steps(self) -> None:
        """The training has had its steps in another launch, so a new seed ends it as it would have there."""
        self._stepped = True

    def stepped(self, optimizer: Optimizer) -> None:
        if (param := _first(optimizer)) is not None:
            if len(self._versions) > _REMEMBERED:
                self._versions.clear()
            self._versions[id(param)] = weakref.ref(param), param._version

    def _look_for_second_phase(self, left: Extent, place: Hashable) -> None:
        last = [
            extent.Use(optimizer, origin.built or (), origin.last_step)
            for optimizer, origin in self._origins.items()
            if origin.training == self._last_stepped
        ]
        if again := extent.stepping_again(left, last, self._outside):
            log.debug("seeds: the loop at %s goes on with the same optimizer", again)
            self._loop = again
            self.start(search=False)
        elif len(self._no_second_phase) < _PLACES:
            self._no_second_phase.add(place)

    def _find_loop(self, origin: _Origin) -> None:
        loops, stack = extent.around(self._outside), extent.here()
        stepping = (
            [loop for loop in loops if not extent.holds(loop, origin.built)]
            if origin.built is not None
            else []
        )
        if not stepping and stack == origin.last_step:  # It was built, or copied, in the loop's first turn.
            stepping = loops[-1:]
        origin.tries, origin.last_step = 0 if stepping else origin.tries - 1, stack
        if not stepping:
            return
        place = len(loops) - len(stepping)
        if origin.continues and self._left and any(loop.path == self._left.path for loop in loops):
            log.debug("seeds: the model goes on training, so the loop at %s was only a part", self._left)
            self._too_narrow.add(self._left.path)
        while place and loops[place].path in self._too_narrow:
            place -= 1
        self._updates, self._left = loops[-1], None
        if self._loop is None or loops[place].is_outside(self._loop):
            self._loop = loops[place]
            log.debug("seeds: the loop at %s is taken for the training", self._loop)

    def _is_innermost(self, updates: Extent) -> bool:
        """A seed for each step, or for each episode that leads to one, does not start a new experiment."""
        return any(loop.path == updates.path for loop in extent.around(self._outside))

    def _guess_end(self, reason: str) -> None:
        if self._state.training:
            self._seeds.rewind()
        self._close(reason)
        self._unmet = True

    def _close(self, reason: str) -> None:
        if self._state.training:
            log.debug("seeds: the training ends, and the ranks draw alike, because %s", reason)
        self._state.training = self._stepped = self._due = False
        self._loop = self._updates = None


def _first(optimizer: Optimizer) -> Tensor | None:
    params = optimizer.param_groups[0]["params"]
    return params[0] if params and not is_lazy(params[0]) and not params[0].is_inference() else None
