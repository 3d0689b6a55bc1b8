"""Decides when a training starts and ends, and so whether the ranks are apart or together.

It starts with a library's training call or with a step. Once an optimizer waits for its first step, the use of an
environment, a loader or a trained module starts it too.

A library's call, `hvdrl.training()` and a decorated function say where they end, and there the ranks meet and take
rank 0's random streams. A plain loop does not say. Its end is noticed at the next draw, seed, module or loader, which
may come on one rank only. So the ranks do not meet there: each derives the same new streams, and they meet when the
next optimizer is built.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdrl.base import loops
from hvdrl.base.frames import call_site
from hvdrl.base.loops import Loop, Stack
from hvdrl.base.messages import log
from hvdrl.base.state import JobState
from hvdrl.data.seeds import Seeds
from hvdrl.host import cuda
from hvdrl.sync.copies import parameters
from hvdrl.sync.engine import Engine

_REMEMBERED = 64
_TRIES = 3  # Steps at which an optimizer's loop is looked for.


class Followers(Protocol):
    """The parts of the job that act on a training's start and end."""

    def waiting_changed(self) -> None: ...
    def parted(self, anew: bool) -> None:
        """`anew` says whether the script may have made new things since the ranks last parted."""

    def rejoined(self) -> None: ...


@dataclass
class _Origin:
    """Where an optimizer was built, and what is known of its loop."""

    built: Stack | None
    continues: bool = False
    """Whether it takes up parameters as the last training left them."""
    training: int = -1
    tries: int = 0
    last_step: Stack = ()


class Trainings:
    """Owns `JobState.training`."""

    def __init__(
        self, state: JobState, seeds: Seeds, engine: Engine, followers: Followers, outside: Stack
    ) -> None:
        """`outside` is the code around the job, whose loops are none of its trainings."""
        self.count = 0
        """How many times the ranks have parted."""
        self.waiting: dict[int, _Origin] = {}
        """By `id`, the parameters of the optimizers whose training has yet to start."""
        self._state = state
        self._seeds = seeds
        self._engine = engine
        self._followers = followers
        self._outside = outside
        self._calls = 0
        self._building = self._stepped = False
        self._due = False  # A training started inside `same_random`.
        self._may_spare = False
        self._last_stepped = 0  # The number of the latest training that has had a step.
        self._loop: Loop | None = None
        self._updates: Loop | None = None  # The innermost loop of steps.
        self._left: Loop | None = None  # The last loop that was left, unless the script has seeded since.
        self._unmet = False  # Whether a training has ended since the ranks last met.
        self._too_narrow: set[Loop] = set()
        self._origins: weakref.WeakKeyDictionary[Optimizer, _Origin] = weakref.WeakKeyDictionary()
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def refresh(self) -> None:
        """Called wherever it matters whether the ranks are apart."""
        loop = self._loop
        if loop and loop.is_left() and not self._is_held_up() and not cuda.is_capturing_now():
            self._end_alone(f"the code has left the loop at {loop}")
            self._left = loop

    def start(self, anew: bool = True, declared: bool = False) -> None:
        """From here on each rank draws its own random numbers. A `declared` training will say where it ends."""
        if self._building or not self._state.distributed:
            return
        self.refresh()
        if self._seeds.sharing:
            self._due = True
        elif self._state.training:
            self._seeds.end_pause()
        else:
            log.debug("seeds: training starts at %s, and each rank draws its own numbers", call_site())
            self._state.training, self._due, self._may_spare = True, False, True
            self.count += 1
            self._stop_waiting()
            self._followers.parted(anew)
        self._may_spare &= not declared

    def experience(self, collects: bool = False) -> None:
        """The script is about to read a loader, or to use an environment, from which it `collects`."""
        if self.waiting and self._state.distributed:
            self.start(anew=not all(origin.continues for origin in self.waiting.values()))
            self._state.collects = collects

    def module_used(self, module: Module) -> None:
        """A call outside any loop only tries the module out."""
        origin = self.waiting.get(id(next(module.parameters(), None)))
        if origin and self._loops_after(origin):
            self.experience()

    def end(self) -> None:
        """A collective. The ranks come together, unless this code is part of a larger training."""
        if self._calls or not self._state.distributed or (self._loop and self._loop.is_in_a_turn()):
            return
        self._engine.meet("end a training", True)
        self._engine.settle()
        self._seeds.reunite()
        self._close(f"its call returns at {call_site()}")
        self._unmet, self._left = False, None

    def finish(self) -> None:
        """A collective, at the end of the job. The code after it draws alike."""
        self._seeds.reunite()
        self._close("the job ends")

    def meet(self) -> None:
        """A collective, before a model is shared. A rank whose last training is over waits here for the others."""
        self.refresh()
        self._engine.meet("distribute a new model or optimizer", self._unmet)
        self._seeds.compare()
        self._unmet = False

    @contextmanager
    def call(self) -> Iterator[None]:
        """Around code that is one training. Nothing inside ends it."""
        self.refresh()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
        self.end()

    @contextmanager
    def building(self) -> Iterator[None]:
        """An optimizer that is built inside waits for its library's training call, and for nothing else."""
        before, self._building = self._building, True
        try:
            yield
        finally:
            self._building = before

    @contextmanager
    def same_random(self) -> Iterator[None]:
        """A collective. A training that starts inside parts the ranks afterwards."""
        self.refresh()
        with self._seeds.shared():
            yield
        if self._due:
            self.start()

    def seeding(self) -> None:
        """The script is about to seed a global stream, as each turn of a loop over seeds does first."""
        self.refresh()
        if self._is_held_up():
            return
        self._left = None
        # A seed for each step, or for each episode that leads to one, does not start a new experiment.
        if not self._stepped or (self._updates and self._updates.frame()):
            return
        if self._loop:
            log.debug("seeds: the seeds given at %s hold for all ranks until the next step", call_site())
            self._seeds.pause()
        else:
            self._end_alone(f"the script seeds again at {call_site()}")

    def built(self, optimizer: Optimizer) -> None:
        origin = self._origins[optimizer] = _Origin(loops.here())
        if (param := _first(optimizer)) is not None and id(param) in self._versions:
            ref, version = self._versions[id(param)]
            origin.continues = ref() is param and version == param._version
        self.expect(optimizer)

    def expect(self, optimizer: Optimizer) -> None:
        """One that hvdrl has not seen being built is older than the job, and so than all of its loops."""
        origin = self._origins.setdefault(optimizer, _Origin(()))
        if not (self._building or self._state.training):
            self.waiting |= dict.fromkeys(map(id, parameters(optimizer)), origin)
            self._followers.waiting_changed()

    def stepping(self, optimizer: Optimizer, note_restart: Callable[[], None]) -> None:
        """It calls back if a model goes on training on samples that the ranks have drawn together."""
        origin = self._origins.get(optimizer) or self._origins.setdefault(optimizer, _Origin(None))
        self.refresh()
        if not self._seeds.apart:
            if origin.continues or origin.training >= 0:
                note_restart()
            self.start(anew=origin.training < 0 and not origin.continues)
        self._stepped = True
        if origin.training != self.count:
            origin.continues = origin.continues or origin.training == self._last_stepped
            origin.training, origin.tries = self.count, _TRIES
        if self._last_stepped != self.count:
            self._last_stepped = self.count
            self._versions.clear()
        if origin.tries and not self._calls:
            self._find_loop(origin)

    def first_step(self) -> None:
        """A collective, at that of each new optimizer."""
        self._seeds.compare()
        self._seeds.spare_unused(self._may_spare and self._seeds.apart and not self._calls)
        self._may_spare = False

    def stepped(self, optimizer: Optimizer) -> None:
        if (param := _first(optimizer)) is not None:
            if len(self._versions) > _REMEMBERED:
                self._versions.clear()
            self._versions[id(param)] = weakref.ref(param), param._version

    def _is_held_up(self) -> bool:
        return bool(self._calls or self._seeds.sharing or self._state.suspended)

    def _loops_after(self, origin: _Origin) -> list[Loop]:
        """Those around the running code that do not build this optimizer anew."""
        built = origin.built
        return (
            [] if built is None else [loop for loop in loops.around(self._outside) if not loop.holds(built)]
        )

    def _find_loop(self, origin: _Origin) -> None:
        """The training is the outermost loop that steps the optimizer and does not build it."""
        around, stack, stepping = loops.around(self._outside), loops.here(), self._loops_after(origin)
        if not stepping and stack == origin.last_step:  # It was built, or copied, in the loop's first turn.
            stepping = around[-1:]
        origin.tries, origin.last_step = 0 if stepping else origin.tries - 1, stack
        if not stepping:
            return
        place = len(around) - len(stepping)
        if origin.continues and self._left in around:
            log.debug("seeds: the model goes on training, so the loop at %s was only a part", self._left)
            self._too_narrow.add(self._left)
        while place and around[place] in self._too_narrow:
            place -= 1
        self._updates, self._left = around[-1], None
        if self._loop is None or around[place].is_outside(self._loop):
            self._loop = around[place]
            log.debug("seeds: the loop at %s is the training", self._loop)

    def _end_alone(self, reason: str) -> None:
        if self._state.training:
            self._seeds.move_on()
        self._close(reason)
        self._unmet = True

    def _close(self, reason: str) -> None:
        if self._state.training:
            log.debug("seeds: the training ends, and the ranks draw alike, because %s", reason)
            self._followers.rejoined()
        self._state.training = self._state.collects = self._stepped = self._due = False
        self._loop = self._updates = None

    def _stop_waiting(self) -> None:
        self.waiting = {}
        self._followers.waiting_changed()


def _first(optimizer: Optimizer) -> Tensor | None:
    params = optimizer.param_groups[0]["params"]
    return params[0] if params and not is_lazy(params[0]) and not params[0].is_inference() else None
