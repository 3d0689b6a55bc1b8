"""A curve has one point at each step, through second trainings and resumes."""

import random
import sys

import pytest

import hvdrl
from hvdrl.report.training import Training
from tests.support import tracking
from tests.support.processes import ROOT, hvdrl_run, slow, write_script

RESUMED = """
import os, time, torch, hvdrl
launch = int(os.environ["LAUNCH"])
w = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([w], 1)
hvdrl.log({"return": -1}, 0)
time.sleep(float(os.environ.get("PAUSE", 0)))
for first in (0, 10):
    for step in hvdrl.resumable(10, w=w, optimizer=optimizer):
        w.sum().backward(), optimizer.step()
        now = first + step + 1
        hvdrl.log({"same": now}, now)
        if now % (2 + launch) == 0 or (launch == 0 and now == 19):
            hvdrl.log({"return": launch}, now)
        if now == 19 and launch == 0:
            raise RuntimeError("preempted")
"""
# The checkpoint is at 15. The first launch went on to log 16, 18 and 19, and the second logs 18.
RETURNS = [(0, -1), *((step, 0) for step in range(2, 15, 2)), (18, 1)]


def resume(launch, folder, env, ranks=1):
    write_script(folder, RESUMED)
    command = [*hvdrl_run(ranks), "--checkpoint-dir", "saved", "--checkpoint-every", "5", "train.py"]
    assert launch(*command, tracking=True, env=env | {"LAUNCH": "0"}, settle=30).code == 1
    ended = launch(*command, tracking=True, env=env | {"LAUNCH": "1", "PAUSE": "3"})
    assert ended.code == 0, ended


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_the_run_shows_the_launch_that_went_on(launch, folder, ranks):
    resume(launch, folder, {"MLFLOW_ENABLE_ASYNC_LOGGING": "true"}, ranks)
    (run,) = tracking.client(folder).search_runs(["0"], run_view_type=3)  # With the deleted ones.
    assert (sorted(tracking.curve(folder, run, "return")), run.data.metrics["return"]) == (RETURNS, 1)
    assert sorted(tracking.curve(folder, run, "same")) == [(step, step) for step in range(1, 21)]
    (kept,) = tracking.artifact(run, "replaced").iterdir()
    rows = [line.split(",") for line in kept.read_text().splitlines()]
    assert [row[1] for row in rows if row[0] == "return"] == ["16", "18", "19"]


@pytest.mark.slow
def test_on_a_server_the_report_shows_that_launch(launch, folder, monkeypatch):
    with tracking.server(folder) as uri:
        resume(launch, folder, {"MLFLOW_TRACKING_URI": uri})
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        found = hvdrl.compare(experiment="Default")
    assert list(zip(found.curves.step, found.curves.value, strict=True)) == RETURNS
    assert found.table.resumed.tolist() == [1]


def placed(points):
    training, found = Training(), []
    for step, updates in points:
        found.append(training.place("curve", step, updates)[0])
        training.next_steps["curve"] = max(training.next_steps["curve"], found[-1] + 1)
    return found


def test_steps_that_start_over_go_on_and_late_points_stay():
    assert placed([(0, 0), (5, 0), (0, 0), (2, 0)]) == [0, 5, 6, 8]
    chance = random.Random(0)
    for _ in range(200):
        phases = [[chance.randint(1, 40), *range(50, chance.randint(101, 400), 50)] for _ in range(3)]
        found = placed(
            (step, updates) for updates, step in enumerate(step for phase in phases for step in phase)
        )
        assert (found, found[-1]) == (sorted(set(found)), sum(phase[-1] for phase in phases))
        shuffled = chance.sample(range(1000), 20)  # As when saved models are evaluated afterwards.
        assert placed((step, 7) for step in shuffled) == shuffled
    assert placed([(100, 1), (200, 2), (400, 3), (300, 4), (500, 5)]) == [100, 200, 400, 300, 500]


@pytest.mark.slow
def test_later_phases_go_on_with_the_curve(launch, folder, monkeypatch):
    script = """
        import d3rlpy, gymnasium, stable_baselines3 as sb3, hvdrl

        @hvdrl.distribute(run_name="learn")
        def learn_thrice():
            model = sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, tensorboard_log="board")
            for stage, steps in ((1, 64), (2, 128), (3, 64)):
                model.learn(steps, lambda *_: model.logger.record("stage", stage) or True)
            model.save("ppo")

        def fine_tune(reloaded):
            env, config = gymnasium.make("Pendulum-v1"), d3rlpy.algos.IQLConfig(batch_size=8)
            data = d3rlpy.algos.RandomPolicyConfig().create().collect(env, n_steps=210)
            evaluators = {"pendulum": d3rlpy.metrics.EnvironmentEvaluator(env, 1)}
            (algo := config.create()).fit(data, 8, 4, evaluators=evaluators)
            if reloaded:
                algo.save("offline.d3")
                algo = d3rlpy.load_learnable("offline.d3")
            algo.fit_online(env, n_steps=40, n_steps_per_epoch=20, eval_env=env, eval_n_trials=1)

        learn_thrice()
        hvdrl.distribute(lambda: sb3.PPO.load("ppo", gymnasium.make("CartPole-v1")).learn(64), run_name="loaded")()
        for name in ("same", "reloaded"):
            hvdrl.distribute(fine_tune, run_name=name)(name == "reloaded")
    """
    ended = launch(sys.executable, write_script(folder, script), tracking=True, env={"PYTHONPATH": str(ROOT)})
    assert ended.code == 0, ended
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    curves = hvdrl.compare("learn", metric="stage").curves
    assert curves[["step", "value", "phase"]].to_numpy().tolist() == [
        [64, 1, 1],
        [128, 2, 2],
        [192, 2, 2],
        [256, 3, 3],
    ]
    assert hvdrl.compare("loaded", metric="time/fps").curves.step.tolist() == [64]
    for name in ("same", "reloaded"):
        found = hvdrl.compare(name)
        curves = found.curves[found.curves.metric == "pendulum+evaluation"]
        assert (curves.step.tolist(), curves.phase.tolist()) == ([4, 8, 28, 48], [1, 1, 2, 2]), found
        assert "<!-- online -->" in found.save(folder / name)[2].read_text()
