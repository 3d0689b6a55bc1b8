"""The other ranks' copies of rank 0's study. They are in memory, so any rank can read its own at any time."""

import copy
import json
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from optuna import Study
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial

from hvdrl.adapter import Session

T = TypeVar("T")


class News(NamedTuple):
    """What has changed in rank 0's study."""

    name: str
    directions: list[Any]
    user_attrs: dict[str, Any]
    system_attrs: dict[str, Any]
    trials: list[FrozenTrial]


def is_shared() -> bool:
    """Whether all ranks are making this call. A script may keep its study on rank 0, under `main_only`."""
    return Session.current().distributed


def on_leader(what: str, function: Callable[[], T]) -> T:
    """A collective. Rank 0 runs the function, and every rank gets its result or its exception."""
    session = Session.current()
    session.group.gather(what, None, everyone=True)
    outcome: tuple[Any, Exception | None] = None, None
    with session.alone():
        try:
            outcome = function() if session.rank == 0 else None, None
        except Exception as error:
            outcome = None, error
    result, raised = session.group.broadcast(what, outcome, everyone=True)
    if raised:
        raise raised
    return result


class Mirrors:
    """Knows which trials of each study the other ranks have for good."""

    def __init__(self) -> None:
        self._final: weakref.WeakKeyDictionary[Study, set[int]] = weakref.WeakKeyDictionary()

    def news(self, study: Study) -> News:
        """On rank 0."""
        final = self._final.setdefault(study, set())
        trials = [_portable(trial) for trial in study.get_trials(deepcopy=False) if trial.number not in final]
        final.update(trial.number for trial in trials if trial.state.is_finished())
        attrs = study.user_attrs, study._storage.get_study_system_attrs(study._study_id)
        return News(study.study_name, study.directions, *map(_plain, attrs), trials)  # type: ignore[call-arg, arg-type]

    def create(self, news: News, sampler: Any, pruner: Any) -> Study:
        """On another rank."""
        study = Study(news.name, _storage(news), sampler, pruner)
        self._final[study] = set()
        self.update(study, news)
        return study

    def update(self, study: Study, news: News) -> None:
        """On another rank. A study that is older than the job lets go of its own storage."""
        if study not in self._final:
            self._final[study] = set()
            study._storage = _storage(news)
            study._study_id = study._storage.get_study_id_from_name(news.name)
            study.study_name = news.name
        storage, key = study._storage, study._study_id
        for name, value in news.user_attrs.items():
            storage.set_study_user_attr(key, name, value)
        for name, value in news.system_attrs.items():
            storage.set_study_system_attr(key, name, value)
        own = storage.get_all_trials(key, deepcopy=False)
        for trial in news.trials:
            if trial.number >= len(own):
                storage.create_new_trial(key, trial)
            elif not own[trial.number].state.is_finished():
                _overwrite(storage, own[trial.number], trial)


def _storage(news: News) -> InMemoryStorage:
    storage = InMemoryStorage()
    storage.create_new_study(news.directions, news.name)
    return storage


def _overwrite(storage: Any, own: FrozenTrial, trial: FrozenTrial) -> None:
    key = own._trial_id
    for name in trial.params.keys() - own.params.keys():
        distribution = trial.distributions[name]
        storage.set_trial_param(key, name, distribution.to_internal_repr(trial.params[name]), distribution)
    for step, value in trial.intermediate_values.items():
        storage.set_trial_intermediate_value(key, step, value)
    for name, value in trial.user_attrs.items():
        storage.set_trial_user_attr(key, name, value)
    for name, value in trial.system_attrs.items():
        storage.set_trial_system_attr(key, name, value)
    if trial.state != own.state:
        storage.set_trial_state_values(key, trial.state, trial.values)


def _portable(trial: FrozenTrial) -> FrozenTrial:
    """Without what only a study in memory can hold, such as a model or a lambda. Each rank has its own of those."""
    sent = copy.copy(trial)
    sent.user_attrs = _plain(trial.user_attrs)
    sent.distributions = {
        name: kind for name, kind in trial.distributions.items() if _takes(pickle.dumps, kind)
    }
    sent.params = {name: trial.params[name] for name in sent.distributions}
    return sent


def _plain(attrs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in attrs.items() if _takes(lambda v: json.dumps(v, default=float), value)
    }


def _takes(dumps: Callable[[Any], Any], value: Any) -> bool:
    try:
        dumps(value)
    except (TypeError, ValueError, AttributeError, pickle.PicklingError):
        return False
    return True
