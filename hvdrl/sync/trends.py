"""Tells from how a value changes on the ranks whether it accumulates, and so is part of the model."""

import enum
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdrl.host import cuda
from hvdrl.sync.slots import Kind

_WIDTH = 32  # A larger value is folded to so many sums, which keeps the differences between ranks.
_KEPT = 64
_FEW, _SOME, _MANY = 3, 15, 47  # Changes.
MOVED, SIZE, LARGEST, RANGE, SHARE, TALLY, AGAIN = range(7)
"""What is known of a change: its squared length, and that of what it changed; its largest element, and the
furthest that any is from the start; the share of the elements that it changed; whether it added whole numbers
only; and whether to an element that had changed before."""


class Verdict(enum.Enum):
    """What becomes of a value that differs between the ranks."""

    UNKNOWN = enum.auto()
    MERGED = enum.auto()
    OWN = enum.auto()


class Evidence(NamedTuple):
    """One rank's. The first row is where it started, and each other row is a change."""

    steps: np.ndarray
    values: np.ndarray
    changes: np.ndarray
    acts: bool
    with_environment: bool
    """Whether it has only ever changed between two steps that had the use of an environment between them."""


class Trend:
    """Follows one value on this rank. It does not wait for a GPU until it is asked for its evidence."""

    def __init__(self, step: int, value: Tensor) -> None:
        self.acts = False
        """Whether it has been seen to change just before an environment's step."""
        self._with_environment = True
        self.first = self._last = _wide(value).clone()
        self._touched = torch.zeros_like(self.first, dtype=torch.bool)
        start = torch.cat([_fold(self._last), self._last.new_zeros(AGAIN + 1)])
        self._rows: deque[tuple[int, Tensor]] = deque([(step, start)], maxlen=_KEPT)
        self._pending: list[tuple[int, Tensor, bool]] = []

    def sample(self, step: int, value: Tensor, with_environment: bool) -> None:
        """`with_environment` says whether one has been used since the last sample."""
        old, new = self._last, _wide(value)
        if new.shape != old.shape or new.device != old.device:
            return
        if not cuda.is_queued(value) and torch.equal(old, new):
            return
        change = new - old
        changed = change != 0
        facts = [
            change.square().sum(),
            (torch.maximum(old.square(), new.square()) * changed).sum(),
            change.abs().max(),
            (old - self.first).abs().max(),
            changed.sum() / changed.numel(),
            ((change >= 0) & (change == change.round())).all(),
            (changed & self._touched).any(),
        ]
        row = torch.cat([_fold(new), torch.stack([fact.to(new.dtype) for fact in facts])])
        self._pending.append((step, row, with_environment))
        self._last, self._touched = new.clone(), self._touched | changed

    def evidence(self) -> Evidence:
        pending, self._pending = self._pending, []
        for step, row, with_environment in pending:
            if row[SHARE - AGAIN - 1] > 0:
                self._rows.append((step, row))
                self._with_environment &= with_environment
        rows = torch.stack([row for _, row in self._rows]).double().cpu().numpy()
        steps = np.array([step for step, _ in self._rows])
        return Evidence(
            steps, rows[:, : -1 - AGAIN], rows[1:, -1 - AGAIN :], self.acts, self._with_environment
        )


class _Facts:
    """What the ranks' evidence shows together."""

    def __init__(self, ranks: Sequence[Evidence]) -> None:
        self.ranks = ranks
        times = np.unique(np.concatenate([rank.steps for rank in ranks]))
        times = times[times >= max(rank.steps[0] for rank in ranks)]
        self.values = np.stack([r.values[np.searchsorted(r.steps, times, "right") - 1] for r in ranks], 1)
        self.apart = (self.values - self.values.mean(1, keepdims=True)).reshape(len(times), -1)
        self.count = len(times) - 1
        self.changes = np.concatenate([rank.changes for rank in ranks])
        self.in_step = all(np.array_equal(rank.steps, ranks[0].steps) for rank in ranks)
        self.is_dense = bool(np.median(self.changes[:, SHARE]) >= 0.5)

    def pace(self, last: int) -> float:
        """The size of the latest changes, relative to what they changed. Fresh noise has about 1.2."""
        recent = np.concatenate([rank.changes[-last:] for rank in self.ranks])
        return float(np.sqrt(recent[:, MOVED].sum() / recent[:, SIZE].sum()))

    def roughness(self) -> float:
        """Von Neumann's ratio of the differences between the ranks: 2 if each is new, near 0 if they last."""
        spread = np.square(self.apart - self.apart.mean(0)).sum()
        return float(np.square(np.diff(self.apart, axis=0)).sum() / spread) if spread else 2.0

    def lasts(self) -> bool:
        """Whether those differences last about as a random walk's do, and more than chance would have it."""
        moves = np.diff(self.apart, axis=0)
        gram = moves @ moves.T
        directions = np.trace(gram) ** 2 / max(np.square(gram).sum(), np.finfo(float).tiny)
        points = self.count + 1
        by_chance = 2 - 4.6 / np.sqrt(points * max(directions, 1))
        return self.roughness() < min(by_chance, 0.4 + 5.4 / (points + 1))

    def grows_apart(self) -> bool:
        return bool((np.diff(np.linalg.norm(self.apart[-_FEW - 1 :], axis=1)) > 0).all())

    def drifted_apart(self) -> bool:
        """Whether the ranks differ by a sum of such changes, and not by one leap before them."""
        path = np.linalg.norm(np.diff(self.apart, axis=0), axis=1).sum()
        return bool(np.linalg.norm(self.apart[0]) <= path)

    def resets(self) -> bool:
        """Whether it has leapt across most of its range, as an episode's return does."""
        return any(
            (
                (late[:, LARGEST] > 5 * np.median(late[:, LARGEST])) & (2 * late[:, LARGEST] > late[:, RANGE])
            ).any()
            for rank in self.ranks
            if len(late := rank.changes[_FEW:])
        )

    def spread(self) -> float:
        """How far the ranks are apart, relative to the value."""
        return float(np.linalg.norm(self.apart[-_SOME:]) / np.linalg.norm(self.values[-_SOME:]))

    def travels(self, last: int = _KEPT) -> bool:
        """Whether its latest changes lead one way, further than a random walk's would."""
        values = self.values[-last - 1 :]
        return bool(np.square(values[-1] - values[0]).sum() > 0.4 * min(len(values), _SOME) * _energy(values))

    def has_settled(self) -> bool:
        """Whether it has come from afar to a level, which no sum does."""
        whole, late = (np.linalg.norm(self.values[-1] - self.values[i]) for i in (0, 3 * self.count // 4))
        return self.travels() and bool(late < 0.08 * whole)

    def is_tally(self) -> bool:
        return bool(
            self.changes[:, TALLY].all() and self.changes[:, AGAIN].any() and self.values.shape[2] > 1
        )

    def has_equal_totals(self) -> bool:
        totals = (self.values - self.values[0]).sum(2)
        return bool((totals == totals[:, :1]).all())


def judge(kind: Kind, ranks: Sequence[Evidence], outlived_episodes: bool) -> Verdict:
    """In doubt a value is left alone: averaging a rank's experience would spoil it."""
    if max(len(rank.changes) for rank in ranks) < _FEW:
        return Verdict.UNKNOWN
    if not all(np.isfinite(rank.values).all() and np.isfinite(rank.changes).all() for rank in ranks):
        return Verdict.OWN
    facts = _Facts(ranks)
    acts = any(rank.acts if kind is Kind.REGISTERED else rank.with_environment for rank in ranks)
    if facts.count < _FEW:
        return Verdict.UNKNOWN
    is_declared = kind is Kind.REGISTERED and not acts
    if not is_declared and not facts.is_tally() and facts.resets():
        return Verdict.OWN
    if _is_part_of_model(facts) if is_declared else _RULES[kind](facts):
        return Verdict.MERGED if outlived_episodes or not acts else Verdict.UNKNOWN
    is_noise = facts.count >= _SOME and facts.roughness() > 1.5
    return Verdict.OWN if is_noise or facts.count >= _KEPT - 1 else Verdict.UNKNOWN


def surely_drifts(ranks: Sequence[Evidence]) -> bool:
    """Whether the evidence is enough to stop a job."""
    facts = _Facts(ranks)
    early, late = (np.linalg.norm(part) for part in (facts.apart[:8], facts.apart[-8:]))
    return bool(
        facts.count >= 2 * _SOME and late > early and facts.roughness() < 0.5 and facts.spread() > 0.01
    )


def _is_part_of_model(facts: _Facts) -> bool:
    """What a module has registered, and changes as it learns."""
    lasts = facts.lasts() or (facts.grows_apart() and facts.roughness() < 1.3)
    return facts.is_tally() or (lasts and facts.pace(_FEW) < 0.55)


def _creeps(facts: _Facts) -> bool:
    """What a module changes as it acts may as well be a recurrent state or a plan, which move faster."""
    return facts.is_tally() or (facts.count >= _SOME and facts.lasts() and facts.pace(8) < 0.06)


def _is_average(facts: _Facts) -> bool:
    """A moving average of something, which has found its level. A sum or a random walk has none."""
    return _is_smooth(facts) and (facts.has_settled() or (facts.spread() < 0.1 and not facts.travels(_SOME)))


def _is_average_or_tally(facts: _Facts) -> bool:
    return _is_average(facts) or (facts.count >= _SOME and facts.is_tally() and facts.has_equal_totals())


def _is_statistic(facts: _Facts) -> bool:
    """An object that holds only numbers need not have found its level, if it has gone a long way without a reset."""
    return _is_average_or_tally(facts) or (facts.count >= _MANY and _is_smooth(facts) and facts.travels())


def _is_smooth(facts: _Facts) -> bool:
    is_regular = facts.count >= _SOME and facts.in_step and facts.is_dense
    return is_regular and not facts.changes[:, TALLY].all() and facts.lasts() and facts.pace(8) < 0.2


def _drifts(facts: _Facts) -> bool:
    return facts.count >= 7 and facts.lasts() and facts.drifted_apart()


_RULES = {
    Kind.REGISTERED: _creeps,
    Kind.STATISTIC: _is_statistic,
    Kind.ATTRIBUTE: _is_average_or_tally,
    Kind.VARIABLE: _is_average,
    Kind.COEFFICIENT: _drifts,
}


def _energy(values: np.ndarray) -> float:
    return float(np.square(np.diff(values, axis=0)).sum())


def _wide(value: Tensor) -> Tensor:
    return value.reshape(-1).to(torch.promote_types(value.dtype, torch.float32))


def _fold(values: Tensor) -> Tensor:
    if len(values) <= _WIDTH:
        return values
    return torch.nn.functional.pad(values, (0, -len(values) % _WIDTH)).view(-1, _WIDTH).sum(0)
