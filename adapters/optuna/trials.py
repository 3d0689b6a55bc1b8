"""A trial has rank 0's number, values and result on every rank, and all ranks prune it or none."""

import copy
import inspect
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from optuna import Study, Trial, TrialPruned
from optuna.trial import FrozenTrial, TrialState

import hvdrl
from hvdrl.adapter import Patches, Session, warn
from hvdrl.adapters.optuna.mirrors import Mirrors, News, is_shared, on_leader


class Trials:
    """Wraps `optimize`, `ask` and `tell`, and what an objective asks of its trial."""

    def __init__(self, patches: Patches, mirrors: Mirrors) -> None:
        self._mirrors = mirrors
        self._shared: weakref.WeakKeyDictionary[Trial, bool] = weakref.WeakKeyDictionary()
        patches.wrap(Study, "optimize", self._optimize)
        patches.wrap(Study, "ask", self._ask)
        patches.wrap(Study, "tell", self._tell)
        patches.wrap(Trial, "_suggest", self._suggest)
        patches.wrap(Trial, "should_prune", self._should_prune)

    def _optimize(self, original: Callable[..., None], study: Study, /, *args: Any, **kwargs: Any) -> None:
        if not is_shared():
            return original(study, *args, **kwargs)
        call = inspect.signature(original).bind(study, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if given["n_jobs"] != 1:
            raise hvdrl.UnsupportedError(
                f"n_jobs={given['n_jobs']} runs trials in threads, and in an hvdrl job all ranks train one trial at a "
                "time. Leave it out, or start one process for each trial."
            )
        catch = tuple(given["catch"]) if isinstance(given["catch"], Iterable) else (given["catch"],)
        deadline = None if given["timeout"] is None else time.monotonic() + given["timeout"]
        given |= {
            "func": partial(self._run, given["func"], catch),
            "catch": catch,
            "timeout": None if deadline is None or given["timeout"] > 0 else 0,
            "callbacks": [*(given["callbacks"] or ()), partial(_stop_together, deadline)],
        }
        try:
            original(*call.args, **call.kwargs)
        except _Fatal as fatal:
            raise fatal.error from fatal.error.__cause__
        self._send(study, "end an Optuna study")

    def _run(
        self, objective: Callable[[Trial], Any], catch: tuple[type[Exception], ...], trial: Trial
    ) -> Any:
        """An error that ends the study leaves at once, so that it ends the job as any other does."""
        session = Session.current()
        ends_trial: tuple[type[Exception], ...] = (TrialPruned, *catch)
        value, error = None, None
        try:
            value = objective(trial)
        except (hvdrl.SyncError, hvdrl.RankFailedError) as raised:
            if isinstance(raised, catch):
                trial.storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)
                raise _Fatal(raised) from None
            raise
        except ends_trial as raised:
            error = raised
        session.model.end_training()
        errors = session.group.gather(
            "end an Optuna trial", error and (isinstance(error, TrialPruned), repr(error)), everyone=True
        )
        self._send(trial.study, "end an Optuna trial")
        if not any(errors.values()):
            return session.group.broadcast("end an Optuna trial", value, everyone=True)
        failed = [(rank, found[1]) for rank, found in errors.items() if found and not found[0]]
        if not failed:
            raise error or TrialPruned
        if error and not isinstance(error, TrialPruned):
            raise error
        raise _caught_as(catch[0], "Rank {} failed: {}".format(*failed[0]))

    def _ask(self, original: Callable[..., Trial], study: Study, fixed_distributions: Any = None) -> Trial:
        if not is_shared():
            trial = original(study)
            self._shared[trial] = False
        else:
            trial = self._ask_leader(original, study)
            self._shared[trial] = True
        for name, distribution in (fixed_distributions or {}).items():
            trial._suggest(name, distribution)
        return trial

    def _ask_leader(self, original: Callable[..., Trial], study: Study) -> Trial:
        Session.current().model.end_training()
        asked: list[Trial] = []

        def ask() -> tuple[int, News]:
            asked.append(original(study))
            return asked[0].number, self._mirrors.news(study)

        number, news = on_leader("start an Optuna trial", ask)
        if asked:
            return asked[0]
        self._mirrors.update(study, news)
        return Trial(study, study._storage.get_trial_id_from_study_id_trial_number(study._study_id, number))

    def _tell(
        self, original: Callable[..., FrozenTrial], study: Study, /, *args: Any, **kwargs: Any
    ) -> FrozenTrial:
        trial = args[0] if args else kwargs["trial"]
        if not (self._is_shared(trial) if isinstance(trial, Trial) else is_shared()):
            return original(study, *args, **kwargs)
        Session.current().model.end_training()
        number = on_leader("end an Optuna trial", lambda: original(study, *args, **kwargs).number)
        self._send(study, "end an Optuna trial")
        return copy.deepcopy(study.get_trials(deepcopy=False)[number])

    def _suggest(self, original: Callable[..., Any], trial: Trial, name: str, distribution: Any) -> Any:
        if name in trial.distributions or not self._is_shared(trial):
            return original(trial, name, distribution)
        # As a number, since a categorical choice need not survive pickling.
        number = on_leader(
            f"get the value of {name} from Optuna",
            lambda: distribution.to_internal_repr(original(trial, name, distribution)),
        )
        if Session.current().rank:
            trial._fixed_params = {**trial._fixed_params, name: distribution.to_external_repr(number)}
        return original(trial, name, distribution)

    def _should_prune(self, original: Callable[..., bool], trial: Trial) -> bool:
        if not self._is_shared(trial):
            return original(trial)
        return on_leader("ask Optuna whether to prune", partial(original, trial))

    def _is_shared(self, trial: Trial) -> bool:
        if not is_shared():
            return False
        if trial not in self._shared:
            self._shared[trial] = True
            if Session.current().rank == 0:
                warn(
                    "This Optuna trial was started outside the hvdrl job, so each rank has a row and a result of its "
                    "own. All train with rank 0's values. Put @hvdrl.distribute on the function that calls "
                    "study.optimize(), or start the script with `hvdrl run`."
                )
        return self._shared[trial]

    def _send(self, study: Study, what: str) -> None:
        news = on_leader(what, partial(self._mirrors.news, study))
        if Session.current().rank:
            self._mirrors.update(study, news)


class _Fatal(BaseException):
    """Carries an error of the job itself past the script's `catch`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _caught_as(kind: type[Exception], message: str) -> Exception:
    """Its constructor may want other arguments."""
    return kind.__new__(kind, message)


def _stop_together(deadline: float | None, study: Study, trial: FrozenTrial) -> None:
    late = deadline is not None and time.monotonic() >= deadline
    if Session.current().group.any(
        "ask whether the Optuna study goes on", study._stop_flag or late, everyone=True
    ):
        study.stop()
