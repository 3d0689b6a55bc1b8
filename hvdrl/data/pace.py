"""The rules of `sooner`: what becomes of a count, a learning rate and a target's rate when N ranks share the steps."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from hvdrl.base.frames import call_site
from hvdrl.base.messages import warn
from hvdrl.base.state import JobState
from hvdrl.errors import UnsupportedError
from hvdrl.options import Options

RAMP = 50
"""Updates over which a learning rate rises from the configured one."""
_SHORTEST_ROLLOUT = 32  # Steps of one environment. Advantages from fewer lean too much on the critic.


def count(configured: float, factor: int) -> int:
    """Rounded up. Zero and negative numbers, which libraries take for "never" or "no limit", stay."""
    return math.ceil(configured / factor) if configured > 0 else int(configured)


def tau(configured: float, factor: float) -> float:
    """One update then moves a target as far as `factor` did."""
    return configured if factor == 1 else 1 - (1 - configured) ** factor


def target(interval: int, rate: float, factor: int) -> tuple[int, float]:
    """A target that moves by `rate` every `interval` updates. What the interval cannot take, the rate does."""
    own = max(1, round(interval / factor))
    return own, tau(rate, factor * own / interval)


def rollout(steps: int, least: int, factor: int) -> int:
    """How many ranks share one rollout, so that the policy is renewed as often. `least` steps fill a minibatch."""
    fits = [n for n in range(2, factor + 1) if not factor % n and steps / n >= max(least, _SHORTEST_ROLLOUT)]
    return max(fits, default=1)


def rate_factor(options: Options, factor: int, on_policy: bool) -> float:
    """`docs/sooner.md` has the measurements behind these."""
    if options.lr_scale != "auto" and factor > 1:
        return options.lr_factor(factor)
    return math.sqrt(factor) if on_policy else factor


class Scaled(int):
    """A small count that the script has scaled. Python shares its plain small integers, so identity would not tell."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Change(NamedTuple):
    """A value that the script has scaled itself."""

    name: str
    before: float
    after: float
    factor: int
    is_rate: bool = False
    turn: int = 0


@dataclass
class Rates:
    """What holds for the optimizers that step in one of an adapter's trainings."""

    factor: float
    turn: int


class Pace:
    """Knows who scales the training that is under way, and so what each optimizer's rate is multiplied by."""

    early: ClassVar[list[Change]] = []
    """What the script has scaled while no job was open."""

    def __init__(
        self, state: JobState, report: Callable[[str, float, float, str], None], speaks: bool
    ) -> None:
        """`report` gets a value's name, what it was, what it is, and a remark."""
        self.report = report
        self.rates: Rates | None = None
        self.library = "a loop of your own"
        """Whose training it is, if no adapter scales it."""
        self._state = state
        self._changes: dict[int, Change] = {}  # By the identity of the result, which libraries pass on.
        self._first_turns: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._speaks = speaks

    @property
    def factor(self) -> int:
        """How many of the script's steps one step stands for."""
        return self._state.size if self._state.options.sooner and self._state.distributed else 1

    @property
    def by_script(self) -> bool:
        """Whether the script scales values itself."""
        return bool(self._changes or self.early)

    def note(self, change: Change) -> None:
        if change.factor > 1 and id(change.after) not in self._changes:
            if all(known.name != change.name for known in self._changes.values()):
                self.report(change.name, change.before, change.after, "")
            elif not change.is_rate and len(self._changes) > 1000:  # It is called at every step.
                return
            self._changes[id(change.after)] = change._replace(turn=self._state.turns)

    def is_scaled(self, value: object) -> bool:
        """Whether this very object is one that the script has scaled."""
        self._adopt_early()
        return id(value) in self._changes or isinstance(value, Scaled)

    def lr_factor(self, optimizer: Any, ramp: bool = True) -> float:
        """Before each step."""
        state = self._state
        if not state.options.sooner:
            return state.options.lr_factor(state.size)
        if optimizer not in self._first_turns:
            self._meet(optimizer)
        given = self._changes.get(id(optimizer.defaults.get("lr")))
        risen = min(1.0, (state.turns - self._first_turns[optimizer]) / RAMP) if ramp else 1.0
        if given and given.is_rate:
            return 1 - (1 - risen) * (1 - given.before / given.after) if given.after else 1.0
        if self.rates:
            return 1 + risen * (self.rates.factor - 1)
        self._require_script()
        return 1.0

    def _meet(self, optimizer: Any) -> None:
        self._adopt_early()
        group = optimizer.param_groups[0]
        rate = group.get("initial_lr", group.get("lr"))
        if given := self._changes.get(id(optimizer.defaults.get("lr"))):
            self._first_turns[optimizer] = given.turn
            return
        self._first_turns[optimizer] = self.rates.turn if self.rates else 0
        if self.rates and rate is not None:
            remark = f", reached over {RAMP} updates"
            self.report(
                f"learning rate {float(rate):g}", float(rate), float(rate) * self.rates.factor, remark
            )
        elif not self.rates:
            self._require_script()
            if self._speaks and not any(change.is_rate for change in self._changes.values()):
                self._speaks = False
                warn(
                    "Under sooner this training takes fewer steps, but at the learning rate of one process, so it "
                    "will learn less. Give its optimizers hvdrl.scale_rate(lr)."
                )

    def _adopt_early(self) -> None:
        for change in self.early if self.factor > 1 else ():
            if change.factor != self.factor:
                raise UnsupportedError(
                    f"The {change.name} was scaled before the job opened, when hvdrl could not know of sooner=True. "
                    "Scale it inside the decorated function, or launch with `hvdrl run --sooner`."
                )
            self.note(change)

    def _require_script(self) -> None:
        if not self._changes:
            raise UnsupportedError(
                f"{call_site()}: sooner cannot scale {self.library}, whose length and intervals hvdrl does not see. "
                "Pass them through hvdrl.scale_count(), the learning rates through hvdrl.scale_rate(), and the "
                "targets' rates through hvdrl.scale_tau(). Or leave the option out."
            )
