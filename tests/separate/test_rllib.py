"""RLlib. `make test-rllib` runs these, and they start Ray only where there is nothing but loopback."""

import os
import shutil
import sys

import psutil
import pytest
import torch

import hvdrl
from hvdrl.adapter import check_conformance
from tests.adapters.test_conformance import SCRIPTS
from tests.resume.support import held_after_each_launch, moved, preempted, signal_last_rank
from tests.support import tracking
from tests.support.models import assert_distinct, assert_same_everywhere, bits
from tests.support.processes import ROOT, WITHOUT_HVDRL, hvdrl_run
from tests.support.watching import every_step_compared


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path_factory):
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert up == ["lo"], (
        "Ray must not reach a network. Run `make test-rllib` as root, or in such a namespace."
    )
    path = tmp_path_factory.getbasetemp()  # One for all tests, since Ray keeps its token there.
    monkeypatch.setenv("HOME", str(path))
    return path


def configuration(name):
    from ray.rllib import algorithms

    config = getattr(algorithms, f"{name}Config")().environment(
        "Pendulum-v1" if name == "SAC" else "CartPole-v1"
    )
    config.rl_module(model_config={"fcnet_hiddens": [8]}).debugging(seed=0).env_runners(num_env_runners=0)
    if name == "PPO":  # With whole episodes, the ranks' batches differ in size.
        config.env_runners(num_env_runners=1, batch_mode="complete_episodes")
        return config.training(
            train_batch_size_per_learner=60, minibatch_size=8, num_epochs=2, grad_clip=0.05, lr=0.02
        )
    config.env_runners(rollout_fragment_length=3 + 2 * hvdrl.rank())
    config.reporting(min_sample_timesteps_per_iteration=15, min_time_s_per_iteration=0)
    return config.training(
        replay_buffer_config={
            "type": "PrioritizedEpisodeReplayBuffer",
            "capacity": 1000,
            "alpha": 0.6,
            "beta": 0.4,
        },
        n_step=3,
        train_batch_size_per_learner=8,
        num_steps_sampled_before_learning_starts=14,
        target_network_update_freq=4,
    )


@pytest.mark.ranks(2, via=["mpi"])
@pytest.mark.parametrize("name", ["PPO", "SAC", "DQN"])
def test_ranks_train_one_model(name):
    import ray

    algorithm = configuration(name).build_algo()
    learner, batches = algorithm.learner_group._learner, []
    losses, clip = learner.compute_losses, learner.postprocess_gradients

    def watch_losses(*, fwd_out, batch):
        batches.append(batch["default_policy"]["obs"].tolist())
        assert_same_everywhere(learner.module["default_policy"])  # Targets too.
        return losses(fwd_out=fwd_out, batch=batch)

    def watch_clip(gradients):
        assert_same_everywhere(list(gradients.values()))
        return clip(gradients)

    learner.compute_losses, learner.postprocess_gradients = watch_losses, watch_clip
    try:
        with every_step_compared(at_least=8):
            results = [algorithm.train() for _ in range(3)]
        assert_distinct(sorted(batches[0]))
        assert len(set(hvdrl.gather(repr(sorted(results[-1]["learners"]["default_policy"].items()))))) == 1
        local = getattr(learner, "curr_kl_coeffs_per_module", None) or getattr(
            learner, "curr_log_alpha", None
        )
        assert_same_everywhere([local["default_policy"] if local else torch.zeros(1)])
        path = algorithm.save_to_path(os.path.abspath("saved"))
        algorithm.restore_from_path(path)
        if ray.is_initialized():
            address = ray.get_runtime_context().gcs_address
            assert_distinct(address)
            assert (address.startswith("127.0.0.1:"), ray._private.worker.get_dashboard_url()) == (True, "")
            own = [
                found
                for child in psutil.Process().children(recursive=True)
                for found in child.net_connections()
            ]
            listening = {found.laddr.ip.removeprefix("::ffff:") for found in own if found.status == "LISTEN"}
            assert listening == {"127.0.0.1"}
    finally:
        algorithm.stop()
        ray.shutdown()


@pytest.mark.ranks(2, via=["mpi"], job=False)
@pytest.mark.parametrize(("name", "buffers"), [("PPO", False), ("SAC", True), ("DQN", False)])
def test_the_scripts_loop_resumes(name, buffers):
    def train(stop_at=None):
        algorithm = configuration(name).env_runners(num_env_runners=0).build_algo()
        learner = algorithm.learner_group._learner
        hvdrl.forget(seen)
        try:
            for turn in range(4):
                result = algorithm.train()
                own = getattr(learner, "curr_kl_coeffs_per_module", None) or getattr(
                    learner, "curr_log_alpha", {}
                )
                moments = [
                    s["exp_avg"] for each in learner._optimizer_parameters for s in each.state.values()
                ]
                state = [*learner.module["default_policy"].parameters(), *own.values(), *moments]
                sampled = result["env_runners"]["num_env_steps_sampled_lifetime"]
                held = len(algorithm.local_replay_buffer or ())
                seen.append((result["training_iteration"], sampled, [*map(bits, state)], held))
                if turn == stop_at:
                    signal_last_rank()
        finally:
            algorithm.stop()

    seen = []
    preempted(train, 1, checkpoint_dir="first", checkpoint_every=1, checkpoint_buffers=buffers)
    before, seen = seen, []
    hvdrl.distribute(train, checkpoint_dir=moved())()
    assert [each[0] for each in seen] == [1, 2, 3, 4]
    assert (seen[0][:2], seen[1]) == (before[0][:2], (*before[1][:3], before[1][3] * buffers))
    assert (seen[2][1] > seen[1][1], seen[3][2] != seen[1][2]) == (True, True)
    assert len({repr(each) for each in hvdrl.gather(seen[3][2])}) == 1


FILLING = """
import json, hvdrl
from tests.separate.test_rllib import configuration

algorithm = configuration("DQN").build_algo()
for _ in range(3):
    algorithm.train()
replay = algorithm.local_replay_buffer
assert len(replay.sample(8)) == 8
held = [row.tolist() for episode in replay.episodes for row in episode.get_observations()]
algorithm.stop()
"""


def test_replay_is_dealt_out_on_another_number_of_ranks(launch, folder):
    before, after = held_after_each_launch(launch, folder, FILLING, [2, 1])
    assert (after, len(before) > 80) == (before, True)


@pytest.mark.ranks(2, via=["mpi"], batch="split")
def test_divided_batches_are_refused():
    with pytest.raises(hvdrl.UnsupportedError, match="batch='split' is not supported for DQN"):
        configuration("DQN").build_algo()


@pytest.mark.ranks(2, via=["mpi"])
def test_what_would_train_apart_is_refused():
    import ray
    from ray import tune
    from ray.rllib.algorithms import APPOConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter

    filtered = configuration("DQN").env_runners(env_to_module_connector=lambda *a: MeanStdFilter())
    for text, action in {
        "APPO is not supported": APPOConfig().environment("CartPole-v1").build_algo,
        "num_learners=2 is not": configuration("DQN").learners(num_learners=2).build_algo,
        "MeanStdFilter is not": filtered.build_algo,
        "Ray Tune trains": lambda: tune.run("PPO"),
        "would join a cluster": lambda: ray.init("auto"),
    }.items():
        with pytest.raises(hvdrl.UnsupportedError, match=text):
            action()
    ray.shutdown()


def test_the_example_leaves_one_folder_and_one_run(launch, folder, home):
    shutil.rmtree(home / "ray_results", ignore_errors=True)  # Those of the other tests.
    example = [ROOT / "examples/rllib_gymnasium.py", "--iterations", "2", "--env-runners", "1"]
    ended = launch(*hvdrl_run(2), *example, tracking=True, timeout=400)
    assert (ended.code, ended.left, "HvdrlWarning" in ended.err) == (0, [], False), ended
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.params["rllib.type"], run.data.metrics["hvdrl/env_steps"]) == (
        "FINISHED",
        "PPO",
        4000,
    )
    assert [step for step, _ in tracking.curve(folder, run, "env_runners/episode_return_mean")] == [1, 2]
    assert len(list((home / "ray_results").iterdir())) == 1
    load = "from ray.rllib.core.rl_module import RLModule; assert RLModule.from_checkpoint(sys.argv[1]).get_state()"
    module = folder / "rllib_checkpoint/learner_group/learner/rl_module/default_policy"
    loaded = launch(sys.executable, "-c", WITHOUT_HVDRL + load, module)
    assert loaded.code == 0, loaded


def test_the_adapter_conforms():
    check_conformance("ray", SCRIPTS / "with_ray.py")
