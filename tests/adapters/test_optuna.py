"""One study: one set of values for each trial, one decision on pruning, and one row in the storage."""

import contextlib
import sqlite3
import time

import optuna
import pytest
import torch
from optuna.trial import TrialState

import hvdrl
from tests.support.models import (
    assert_agreed,
    assert_distinct,
    assert_same_everywhere,
    mlp,
    of_rank,
    warns_on_main,
)

pytestmark = pytest.mark.ranks(2, 3, via=["mpi"])

STORAGE = "sqlite:///study.db"


def objective(trial):
    rate, width = trial.suggest_float("rate", 1e-3, 0.1, log=True), trial.suggest_int("width", 2, 9)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[
        trial.suggest_categorical("kind", ["sgd", "adam"])
    ]
    assert_agreed([trial.number, rate, width, trial.params, torch.rand(1).item()])
    net = mlp(2, width, 1)
    optimizer = kind(net.parameters(), lr=rate)
    for _ in range(3):
        optimizer.zero_grad()
        loss = net(torch.randn(4, 2, dtype=torch.float64)).square().mean()
        loss.backward()
        optimizer.step()
    assert_same_everywhere(net)
    assert_distinct(loss.item())
    trial.set_user_attr("loss", loss.item())
    return loss.item()


def table(study):
    return [
        (t.number, t.state, t.params, t.values, t.intermediate_values, t.user_attrs) for t in study.trials
    ]


def rows():
    hvdrl.barrier()
    with contextlib.closing(sqlite3.connect("study.db")) as database:
        return [state for (state,) in database.execute("select state from trials")]


@pytest.mark.thorough
@pytest.mark.parametrize("storage", [None, STORAGE, "object"])
@pytest.mark.slow
def test_a_study(storage):
    given = optuna.storages.RDBStorage(STORAGE) if storage == "object" else storage
    study = optuna.create_study(storage=given)
    study.enqueue_trial({"width": 7})
    study.optimize(objective, n_trials=3)
    assert_agreed([study.study_name, table(study), study.best_params])
    assert (len(study.trials), study.trials[0].params["width"]) == (3, 7)
    assert [trial.value == trial.user_attrs["loss"] for trial in study.trials] == [True] * 3
    if storage:
        again = optuna.load_study(study_name=study.study_name, storage=STORAGE)
        assert table(again) == table(study)
        again.optimize(objective, n_trials=1)
        assert rows() == ["COMPLETE"] * 4


def test_a_seeded_sampler_gives_the_values_of_one_process():
    def search():
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=2))
        study.optimize(lambda trial: trial.suggest_float("x", -1, 1) ** 2, n_trials=5)
        return table(study)

    assert search() == hvdrl.main_only(search)()


def test_pruning_follows_rank_0():
    def pruned(trial):
        trial.report(trial.number * (1 if hvdrl.is_main() else -1), step=0)
        if trial.should_prune():
            raise optuna.TrialPruned
        return objective(trial)

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.5))
    study.optimize(pruned, n_trials=2)
    assert_agreed(table(study))
    assert [(trial.state, trial.intermediate_values) for trial in study.trials] == [
        (TrialState.COMPLETE, {0: 0}),
        (TrialState.PRUNED, {0: 1}),
    ]


def test_a_trial_that_fails_on_one_rank_fails_on_all():
    def flaky(trial):
        value = objective(trial)
        if trial.number == 0 and hvdrl.rank() == 1:
            raise ValueError("diverged")
        return value

    study = optuna.create_study()
    study.optimize(flaky, n_trials=2, catch=ValueError)
    assert [trial.state for trial in study.trials] == [TrialState.FAIL, TrialState.COMPLETE]


def test_catch_does_not_swallow_a_sync_error():
    study = optuna.create_study()
    with pytest.raises(hvdrl.SyncError, match="different paths"):
        study.optimize(
            lambda trial: trial.suggest_float(f"x{hvdrl.rank()}", 0, 1), n_trials=2, catch=Exception
        )
    assert [trial.state for trial in study.trials] == [TrialState.FAIL]


def test_all_ranks_stop_together():
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1, 2, 3]}))
    study.optimize(lambda trial: trial.suggest_int("x", 1, 3))
    assert sorted(trial.value for trial in study.trials) == [1, 2, 3]
    study = optuna.create_study()
    study.optimize(lambda trial: time.sleep(0.1 * hvdrl.rank()) or 1, timeout=0.05)
    assert len(study.trials) == 1


@pytest.mark.thorough
def test_ask_and_tell():
    study = optuna.create_study(storage=STORAGE)
    for _ in range(2):
        trial = study.ask({"x": optuna.distributions.FloatDistribution(0, 1)})
        assert_agreed(study.tell(trial, objective(trial)).value)
    assert_agreed(table(study))
    assert rows() == ["COMPLETE"] * 2


def test_a_script_that_keeps_its_study_on_one_rank():
    @hvdrl.main_only
    def choose():
        return optuna.create_study(storage=STORAGE).ask().suggest_float("rate", 0, 1)

    (rate,) = set(hvdrl.gather(choose()))
    assert (0 <= rate <= 1, rows()) == (True, ["RUNNING"])


def test_threads_are_refused():
    with pytest.raises(hvdrl.UnsupportedError, match="n_jobs=2"):
        optuna.create_study().optimize(objective, n_trials=2, n_jobs=2)


@pytest.mark.slow
@pytest.mark.ranks(via=["mpi"], job=False)
def test_a_study_that_is_older_than_the_job():
    study = optuna.create_study(storage=of_rank(STORAGE, None))
    hvdrl.distribute(lambda: study.optimize(objective, n_trials=2))()
    assert_agreed(table(study))
    assert rows() == ["COMPLETE"] * 2
    with warns_on_main("started outside the hvdrl job"):
        optuna.create_study().optimize(hvdrl.distribute(objective), n_trials=1)
