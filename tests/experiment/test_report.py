"""The rules, the formats and the files of `hvdrl report` and `hvdrl.compare`."""

import csv
import io
import math
import os
import re
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from click.testing import CliRunner

import hvdrl
from hvdrl.cli import commands
from hvdrl.errors import HvdrlError
from hvdrl.experiment import references
from hvdrl.report.tracking_store import create_store

NASTY = "=a|b_&$\\frac{\n"
RUNS = {
    **{("a", seed): [0, score] for seed, score in enumerate([1, 2, 3, 4, 5, 6, 20, 1000])},
    (NASTY, 0): [0, 1, 2],
    (NASTY, 1): [0, math.nan, 4],
    (NASTY, 2): [0, 1, math.nan],
    (NASTY, 3): [0, 1, math.inf],
}
SEEDS = {"a": (3, 3), "b": (9, 3), "c": (2, 0)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    folder = tmp_path_factory.mktemp("store")
    create_store(uri := f"sqlite:///{folder}/mlflow.db")
    client, experiments = MlflowClient(uri), {}

    def add(experiment, name, params, curves, tags=None):
        """Each curve is a list of steps and values, and they are logged one after another."""
        if experiment not in experiments:
            experiments[experiment] = client.create_experiment(experiment, str(folder / "artifacts"))
        run = client.create_run(experiments[experiment], 0, tags, name).info.run_id
        points = [(key, value, step) for key, curve in curves.items() for step, value in curve]
        metrics = [Metric(key, value, 1000 * time, step) for time, (key, value, step) in enumerate(points)]
        client.log_batch(run, metrics, [Param(*pair) for pair in params.items()])
        client.log_text(run, name, "model.txt")
        client.set_terminated(run)

    for (algo, seed), values in RUNS.items():
        add("mine", f"run-{len(algo)}-{seed}", {"algo": algo}, {"eval/return": list(enumerate(values))})
    client.create_run(experiments["mine"], run_name="unfinished")
    for algo, counts in SEEDS.items():
        for task, count, score in zip(("easy", "hard"), counts, (100, -5), strict=True):
            for seed in range(count):
                tags = {"hvdrl.resumed_at_step": "5"} if (algo, task, seed) == ("a", "hard", 0) else {}
                add(
                    "tasks",
                    f"{algo}-{task}-{seed}",
                    {"algo": algo, "env": task},
                    {"return": [(9, score)]},
                    tags,
                )
    curves = {
        "offline/eval_return": [(10, 1), (20, 2)],
        "online/eval_return": [(5, 3), (10, 4)],
        "online/train_return": [(2, 0), (9, 5)],
        "online/eval_return_std": [(5, 1), (10, 1)],
        "gain _train_": [(0, 9), (8, 8), (0, 7), (3, 6)],
    }
    add("phases", "both", {}, curves)
    with (
        closing(sqlite3.connect(folder / "mlflow.db")) as tables,
        tables,
    ):  # MLflow lists the newest 1,000 first.
        columns = "name, artifact_location, lifecycle_stage, creation_time"
        rows = [(f"other {number}", 2**50) for number in range(1100)]
        tables.executemany(f"INSERT INTO experiments ({columns}) VALUES (?, '', 'active', ?)", rows)
    return folder


@pytest.fixture
def report(store, monkeypatch):
    monkeypatch.chdir(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    return lambda *words: CliRunner().invoke(commands, ["report", *words], catch_exceptions=False)


def test_the_table_states_its_rules_and_names_stay_text(report, store):
    shown = report("--experiment", "mine", "--group-by", "algo")
    lines = shown.stdout.splitlines()
    assert lines[1].split() == ["=a|b_&$\\frac{\\n", "2", "of", "4", "3.000", "2.000,", "4.000"]
    assert (lines[2].split()[:3], lines[2].split()[4]) == (["a", "8", "4.500"], "to")
    assert lines[3] == "Left out, since they have not finished: unfinished."
    assert "end in NaN" in lines[4] and lines[4].count("run-") == 2
    assert "The runs end between steps 1 and 2" in lines[5]
    assert re.search(
        r"best row .* algo=a\. .* is 0\.69 .*\n.* run-1-7, with 1000\.\n.*model\.txt\n", shown.output
    )
    files = {path.suffix: path for path in (store / "hvdrl-report").glob("eval_return.*")}
    rows = list(csv.reader(io.StringIO(files[".csv"].read_text())))
    assert rows[1] == [f"'{NASTY}", "eval/return", "4", "2", "3.0", "", "", "0"]
    assert r"| =a\|b\_\&\$\\frac{\\n | 2 of 4 | 3.000 |" in re.sub(" +", " ", files[".md"].read_text())
    latex = r"=a\textbar{}b\_\&\$\textbackslash{}frac\{\textbackslash{}n & 2 of 4 & $3.000$ & & $2.000$, $4.000$ \\"
    assert latex in [" ".join(line.split()) for line in files[".tex"].read_text().splitlines()]
    behind = [pd.read_csv(path) for path in (store / "hvdrl-report").glob("eval_return-*.csv")]
    assert len(behind) == 5
    assert not [cell for frame in behind for cell in frame.to_numpy().ravel() if str(cell).startswith("=")]


def test_chosen_runs_against_time(report, store):
    table = report("run-1-6", "run-1-7", "--last", "2", "--against", "time", "--format", "CSV").stdout
    assert table.splitlines()[1] == "eval/return,2,2,255.0,,,0"
    assert (store / "hvdrl-report/eval_return-by-time.png").exists()
    assert hvdrl.compare(filter="params.algo = 'a'", metric="eval/return").table.iqm.tolist() == [4.5]


def test_tasks_count_equally_and_the_figure_follows_its_flags(report, store):
    (store / "scores.csv").write_text("easy,0,100\nhard,-5,20")
    words = "--experiment tasks --group-by algo --tasks env --reference scores.csv --out paper --size 6x4"
    labels = ["--title", "The $title", "--ylabel", "The score", "--xlabel", "The updates"]
    lines = report(
        *words.split(), *labels, "--name", "algo=a=Ours (k=2)", "--name", "hard=Hard"
    ).stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:4]] == [
        ["a", "6", "0.5000"],
        ["b", "12", "0.5000"],
        ["c", "2"],
    ]
    assert lines[4:] == [
        "Not ranked, since algo=c has no score for: hard.",
        "Resumed from a checkpoint: a-hard-0.",
    ]
    texts = set(re.findall(r"<!-- (.*) -->", (store / "paper/return.svg").read_text()))
    assert {*labels[1::2], "Ours (k=2)", "easy", "Hard", "all tasks", "not ranked"} <= texts
    pdf = (store / "paper/return.pdf").read_bytes()
    assert (b"/MediaBox [ 0 0 432 288 ]" in pdf, b"/Type3" in pdf) == (True, False)
    assert pd.read_csv(store / "paper/return-improvement.csv").probability.tolist() == [0.5, 0.5]
    runs = pd.read_csv(store / "paper/return-runs.csv")
    assert (runs.groupby("task").score.mean().tolist(), runs[runs.resumed].run.tolist()) == (
        [1, 0],
        ["a-hard-0"],
    )


def test_each_return_is_reported_and_phases_make_one_curve(report):
    before = dict(os.environ)
    found = hvdrl.compare("both", smooth=2)
    assert found.metrics == ["offline/eval_return+online/eval_return", "online/train_return"]
    assert found.table.iqm.tolist() == [4, 5]
    points = found.curves[["step", "value", "phase"]].to_numpy().tolist()
    assert points[:4] == [[10, 1, 1], [20, 2, 1], [25, 3, 2], [30, 4, 2]]
    assert (found.bands.iqm.tolist()[:4], dict(os.environ)) == ([1, 1.5, 2.5, 3.5], before)


def test_metrics_by_their_logged_names_and_steps_that_start_over(report):
    table = report(
        "both", "--metric", "gain [train]", "--metric", "Online/Eval_Return", "--format", "csv"
    ).stdout
    assert table.splitlines()[1:] == ["gain [train],1,1,6.0,,,0", "online/eval_return,1,1,4.0,,,0"]


def test_the_best_run_and_its_files(report):
    for metric, settings, name in [("eval/return", "a", "run-1-7"), ("min:eval/return", NASTY, "run-14-0")]:
        best = hvdrl.compare(experiment="mine", group_by="algo", metric=metric).best()
        with open(*best.files) as model:
            assert (best.settings, best.run, model.read()) == ({"algo": settings}, name, name)


@pytest.mark.parametrize(
    "text",
    [
        "Hopper,-20.5,3234\nAnt,0,1",
        "\ufefftask;random;expert\r\n\r\n hopper ;-20,5;3234\r\n;;\r\n",
        "Expert\tEnv\tRandom\n3234\tHOPPER\t-20.5\n",
        '# D4RL\n"Hopper", -20.5, "3,234.0",\n',
        "Hopper   -20.5  3.234e3",
    ],
)
def test_a_reference_as_users_save_it(tmp_path, text):
    (tmp_path / "scores").write_bytes(text.encode())
    assert references.for_tasks(tmp_path / "scores", ["Hopper"]) == {"Hopper": (-20.5, 3234)}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Ant,0,1", "lacks Hopper"),
        (b"Hopper,1,1", "not two different numbers"),
        (b"Hopper,0,1\nhopper,0,2", "twice"),
        (b"Hopper;0;3,234", "thousands or a fraction"),
        ("Hopper,0,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_reference_names_its_cause(tmp_path, data, cause):
    (tmp_path / "scores").write_bytes(data)
    with pytest.raises(HvdrlError, match=cause):
        references.for_tasks(tmp_path / "scores", ["Hopper"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "No sweep has run here"),
        (["it's"], "is no sweep's folder, and no run"),
        (["--experiment", "yours"], "There are: "),
        (["--experiment", "mine", "--metric", "eval/retrun"], "Did you mean 'eval/return'"),
        (["--experiment", "mine", "--metric", "x"], "They have: eval/return"),
        (["--experiment", "mine", "--group-by", "algos"], "Did you mean 'algo'"),
        (["--experiment", "mine", "--name", "b=B"], "no row, value or task 'b'"),
        (["--filter", "algo is a"], "MLflow at .* says"),
    ],
)
def test_a_bad_choice_names_its_cause(report, words, cause):
    with pytest.raises(HvdrlError, match=cause):
        report(*words)
