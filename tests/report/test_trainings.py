"""Each training has its own run, with plain names, one axis, and what it takes to repeat it."""

import sys

import pytest
import torch

from tests.support import tracking
from tests.support.processes import ROOT, hvdrl_run, write_script

PLAIN = """
import os, pathlib, sys, torch, hvdrl

def train(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 + seed)
    hvdrl.log_params({"gamma": seed})
    for step in hvdrl.resumable(4, model=model, optimizer=optimizer):
        (model.weight * torch.rand(1)).sum().backward()
        optimizer.step()
        model.weight.data.fill_(10 * seed + step)
        hvdrl.log({"score": [1, 3, 2, 0][step] + 10 * seed}, 100 * step)
        if os.environ.get("FAIL") == f"{seed}-{step}":
            raise ValueError("broken")
    pathlib.Path(f"result{seed}").write_text(str(seed))
    hvdrl.log_artifact(f"result{seed}", "results/seed.txt")
"""


@pytest.mark.slow
def test_a_loop_over_seeds_that_fails_and_resumes(launch, folder):
    script = "for seed in range(3):\n    if not os.path.exists(f'result{seed}'):\n        train(seed)"
    flags = ["--checkpoint-dir", "saved", "--checkpoint-every", "1", "--keep-best", "score"]
    flags += ["--experiment", "my 'study'", "--tags", "team=rl", "--tags", "note=a, b"]
    command = [*hvdrl_run(2), *flags, write_script(folder, PLAIN + script)]
    assert launch(*command, tracking=True, env={"FAIL": "1-2"}, settle=30).code == 1
    parent, children = tracking.family(folder)
    assert [run.info.status for run in (parent, *children)] == ["FAILED", "FINISHED", "FAILED"]
    assert all(tracking.artifact(run, "failure.txt").exists() for run in (parent, children[1]))

    ended = launch(*command, tracking=True)
    assert (ended.code, "loop2-step000000002" in ended.err) == (0, True), ended
    parent, children = tracking.family(folder)
    assert f"run {parent.info.run_name} in" in ended.err
    assert tracking.client(folder).get_experiment(parent.info.experiment_id).name == "my 'study'"
    for run in (parent, *children):
        assert (run.info.status, run.data.tags["team"], run.data.tags["note"]) == ("FINISHED", "rl", "a, b")
        assert not tracking.artifact(run, "failure.txt").exists()
    assert [run.data.tags.get("hvdrl.resumed_at_step") for run in children] == [None, "2", None]
    assert [run.info.run_name for run in children] == ["training-1", "training-2", "training-3"]
    assert (parent.data.metrics, parent.data.params["hvdrl.size"]) == ({}, "2")
    for seed, run in enumerate(children):
        scores = [(100 * step, score + 10 * seed) for step, score in enumerate([1, 3, 2, 0])]
        assert tracking.curve(folder, run, "score") == scores
        assert {step for step, _ in tracking.curve(folder, run, "hvdrl/waiting_share")} <= {0, 100, 200, 300}
        params = [float(run.data.params[name]) for name in ("gamma", "seed.torch", "optimizer.lr")]
        assert params == [seed, seed, 1 + seed]
        assert tracking.artifact(run, "results/seed.txt").read_text() == str(seed)
        (best,) = torch.load(tracking.artifact(run, "best_model.pt")).values()
        assert (best["weight"].item(), run.data.tags["hvdrl.best.step"]) == (10 * seed + 1, "100")


@pytest.mark.slow
def test_two_decorated_calls_with_one_checkpoint_folder_are_two_runs(launch, folder):
    script = (
        "for seed in (0, 1):\n    hvdrl.distribute(train, checkpoint_dir='saved', run_name=f's{seed}')(seed)"
    )
    for _ in range(2):
        ended = launch(sys.executable, write_script(folder, PLAIN + script), tracking=True)
        assert ended.code == 0, ended
        found = [
            (
                run.info.run_name,
                run.data.metrics["score"],
                tracking.artifact(run, "results/seed.txt").read_text(),
            )
            for run in tracking.runs(folder)
        ]
        assert found == [("s0", 0, "0"), ("s1", 10, "1")]


@pytest.mark.slow
@pytest.mark.parametrize("own_runs", ["one", "each", "nested"])
def test_trainings_in_the_scripts_own_runs(launch, folder, own_runs):
    script = f"""
import contextlib, mlflow
def run(kinds, **arguments):
    return mlflow.start_run(**arguments) if {own_runs!r} in kinds else contextlib.nullcontext()
with run(["one", "nested"], run_name="all"):
    for seed in range(2):
        with run(["each", "nested"], run_name=f"training-{{seed + 1}}", nested=True):
            train(seed)
"""
    ended = launch(*hvdrl_run(2), write_script(folder, PLAIN + script), tracking=True)
    assert (ended.code, "HvdrlWarning" in ended.err) == (0, False), ended
    runs = tracking.runs(folder) if own_runs == "each" else tracking.family(folder)[1]
    assert [(run.info.run_name, run.info.status) for run in runs] == [
        (f"training-{n}", "FINISHED") for n in (1, 2)
    ]
    assert [[score for _, score in tracking.curve(folder, run, "score")] for run in runs] == [
        [1, 3, 2, 0],
        [11, 13, 12, 10],
    ]


@pytest.mark.slow
def test_libraries_trainings(launch, folder):
    script = """
        import d3rlpy, stable_baselines3 as sb3
        from tests.adapters.d3rlpy.support import buffer, create

        for seed in range(2):
            d3rlpy.seed(seed)
            create("SAC").fit(buffer(), n_steps=4, n_steps_per_epoch=2, show_progress=False)
        ppo = sb3.PPO("MlpPolicy", "CartPole-v1", lambda left: 0.001 * left, n_steps=64, n_epochs=2, verbose=1)
        ppo.learn(128).save("ppo")
        sb3.PPO.load("ppo")
    """
    command = [*hvdrl_run(2), "--keep-best", "min:critic_loss", write_script(folder, script)]
    ended = launch(*command, tracking=True, env={"PYTHONPATH": str(ROOT)})
    assert (ended.code, "| checkpoints" in ended.err, "HvdrlWarning" in ended.err) == (0, False, False), ended
    _, (*sacs, ppo) = tracking.family(folder)
    assert [run.info.run_name for run in (*sacs, ppo)] == ["SAC-1", "SAC-2", "PPO-3"]
    for seed, run in enumerate(sacs):
        losses = dict(tracking.curve(folder, run, "critic_loss"))
        assert (list(losses), tracking.curve(folder, run, "hvdrl/samples_seen")[-1][0]) == ([2, 4], 4)
        assert (run.data.params["seed.torch"], run.data.params["d3rlpy.n_steps"]) == (str(seed), "4")
        assert {"hvdrl.effective_batch", "data.fingerprint"} <= run.data.params.keys()
        assert float(run.data.tags["hvdrl.best.value"]) == min(losses.values())
        assert all(tracking.artifact(run, name).exists() for name in ("model.d3", "best_model.d3"))
    for key in ("rollout/ep_rew_mean", "hvdrl/episode_return", "hvdrl/waiting_share"):
        assert tracking.curve(folder, ppo, key)[-1][0] == 128
    wanted = {"n_steps": "64", "env": "CartPole-v1", "policy": "ActorCriticPolicy", "clip_range": "0.2"}
    wanted |= {"learning_rate": "from 0.001, through 0.0005, to 0", "start_time": None}
    assert {name: ppo.data.params.get(f"sb3.{name}") for name in wanted} == wanted
