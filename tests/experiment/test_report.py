"""The numbers, the rules and the formats of `hvdrl report`."""

import csv
import io
import math
import re

import numpy as np
import pytest
from click.testing import CliRunner

from hvdrl.cli import commands
from hvdrl.errors import HvdrlError
from hvdrl.experiment import statistics

NASTY = "=a|b_&$\\frac{\n"
RUNS = {
    **{("a", seed): [0, score] for seed, score in enumerate([1, 2, 3, 4, 5, 6, 20, 1000])},
    (NASTY, 0): [0, 1, 2],
    (NASTY, 1): [0, math.nan, 4],
    (NASTY, 2): [0, 1, math.nan],
    (NASTY, 3): [0, 1, math.inf],
}


def test_a_case_worked_out_by_hand():
    """Of 1, 2, 3, 4, 5, 6, 20 and 1000 the middle half is 3 to 6.

    Four draws from 0, 0, 0, 8 have an IQM of 8 with three or four eights, which is 13 of 256 cases or 5.1%. So the
    97.5th percentile is 8. With five zeros and one 8, six draws need three eights (6.2%) for an IQM of 4, and four
    (0.9%) for 6, so it is 4.
    """
    assert statistics.estimate([np.array([1.0, 2, 3, 4, 5, 6, 20, 1000])]).value == 4.5
    assert statistics.estimate([np.array([0.0, 0, 0, 8])]) == (0, 0, 8)
    assert statistics.estimate([np.array([0.0, 0, 0, 0, 0, 8])]) == (0, 0, 4)


def test_runs_are_drawn_within_their_tasks():
    assert statistics.estimate([np.zeros(2), np.full(2, 8.0)]) == (4, 4, 4)
    assert statistics.estimate([np.array([0.0, 0, 8, 8])]) == (4, 0, 8)
    assert statistics.estimate([np.zeros(3), np.array([8.0])]) == (0, 0, 0)


def test_a_band_covers_what_all_runs_cover():
    long = np.arange(10_000.0)
    places, (middle, low, high) = statistics.band(
        [[(long, long), (long[500:7000:7], long[500:7000:7] + 100)]]
    )
    assert (places[0], places[-1], len(places)) == (500, 6996, 100)
    for found, shift in [(low, 0), (middle, 50), (high, 100)]:
        assert found[1:-1] == pytest.approx(places[1:-1] + shift, abs=4)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    folder = tmp_path_factory.mktemp("store")
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    experiment = client.create_experiment("mine", str(folder / "artifacts"))
    for (algo, seed), values in RUNS.items():
        run = client.create_run(experiment, 0, run_name=f"run-{len(algo)}-{seed}").info.run_id
        points = [Metric("eval/return", value, 1000 * step, step) for step, value in enumerate(values)]
        client.log_batch(run, points, [Param("algo", algo)])
        client.set_terminated(run)
    client.create_run(experiment, run_name="unfinished")
    return folder


@pytest.fixture
def report(store, monkeypatch):
    monkeypatch.chdir(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    return lambda *words: CliRunner().invoke(commands, ["report", *words], catch_exceptions=False).stdout


def test_the_table_states_its_rules_and_names_stay_text(report, store):
    lines = report("--experiment", "mine", "--group-by", "algo").splitlines()
    assert lines[1].split() == ["=a|b_&$\\frac{\\n", "2", "of", "4", "3.000", "2.000", "to", "4.000"]
    assert lines[2].split()[:3] == ["a", "8", "4.500"]
    assert lines[3] == "Left out, since they have not finished: unfinished."
    assert "end in NaN" in lines[4] and lines[4].count("run-") == 2
    assert "The runs end between steps 1 and 2" in lines[5]
    files = {path.suffix: path for path in (store / "hvdrl-report").glob("eval_return.*")}
    rows = list(csv.reader(io.StringIO(files[".csv"].read_text())))
    assert rows[1] == [f"'{NASTY}", "eval/return", "4", "2", "3.0", "2.0", "4.0"]
    assert r"| =a\|b\_\&\$\\frac{\\n | 2 of 4 | 3.000 |" in re.sub(" +", " ", files[".md"].read_text())
    latex = r"=a\textbar{}b\_\&\$\textbackslash{}frac\{\textbackslash{}n & 2 of 4 & $3.000$ & $2.000$ to $4.000$ \\"
    assert latex in [" ".join(line.split()) for line in files[".tex"].read_text().splitlines()]
    assert files[".png"].stat().st_size > 10_000


def test_chosen_runs_against_time(report, store):
    table = report("run-1-6", "run-1-7", "--last", "2", "--against", "time", "--format", "CSV")
    assert table.splitlines()[1] == "eval/return,2,2,255.0,10.0,500.0"
    assert (store / "hvdrl-report/eval_return-by-time.png").exists()
    assert report("--filter", "params.algo = 'a'").splitlines()[1].split()[:2] == ["8", "4.500"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "No sweep has run here"),
        (["it's"], "is no sweep's folder, and no run"),
        (["--experiment", "yours"], "There are: .*mine"),
        (["--experiment", "mine", "--metric", "eval/retrun"], "Did you mean 'eval/return'"),
        (["--experiment", "mine", "--metric", "x"], "They have: eval/return"),
        (["--experiment", "mine", "--group-by", "algos"], "Did you mean 'algo'"),
        (["--filter", "algo is a"], "MLflow at .* says"),
    ],
)
def test_a_bad_choice_names_its_cause(report, words, cause):
    with pytest.raises(HvdrlError, match=cause):
        report(*words)
