"""LightZero and DI-engine, through their own entry points. `make test-lightzero` runs these."""

import copy
import importlib
import os
import sys
from pathlib import Path

import pytest

import hvdrl
from hvdrl.adapter import check_conformance
from tests.adapters.test_conformance import SCRIPTS
from tests.resume.support import held_after_each_launch, moved, preempted, signal_last_rank
from tests.support import tracking
from tests.support.models import assert_distinct, assert_same_everywhere, bits
from tests.support.processes import ROOT, WITHOUT_HVDRL, hvdrl_run
from tests.support.watching import every_step_compared


def configuration(module):
    found = importlib.import_module(module)
    config, create = copy.deepcopy((found.main_config, found.create_config))
    config.exp_name = "experiment"
    config.env.update(collector_env_num=2, evaluator_env_num=1, n_evaluator_episode=1)
    return config, create


@pytest.fixture
def batches(monkeypatch):
    from ding.worker import BaseLearner

    seen, train = [], BaseLearner.train
    monkeypatch.setattr(
        BaseLearner, "train", lambda self, data, *a: seen.append(data) or train(self, data, *a)
    )
    return seen


@pytest.mark.ranks(2, checkpoint_every=2, keep_last=2)
@pytest.mark.parametrize(("algorithm", "manager"), [("efficientzero", "subprocess"), ("muzero", "base")])
def test_lightzero(algorithm, manager, batches):
    from lzero.entry import train_muzero

    config, create = configuration(f"zoo.classic_control.cartpole.config.cartpole_{algorithm}_config")
    create.env_manager.type = manager
    # The ranks' episodes differ in length, and so would their buffers, update counts and stops.
    config.policy.update(
        collector_env_num=2, evaluator_env_num=1, n_episode=2, num_simulations=2, batch_size=45
    )
    config.policy.update(update_per_collect=None, replay_ratio=0.1, eval_freq=5, multi_gpu=True)
    config.policy.model.update(latent_state_dim=16, lstm_hidden_size=16)
    with every_step_compared(at_least=5) as steps:
        policy = train_muzero([config, create], max_env_step=150)
    assert len(set(hvdrl.gather(len(steps)))) == 1
    assert_distinct(batches[0][0][0].tolist())
    assert_same_everywhere(policy._model)
    assert_same_everywhere(policy._target_model.state_dict())
    hvdrl.barrier()
    assert os.listdir() == ["experiment"]
    assert len(list(Path("experiment/log/serial").iterdir())) == 1
    numbered = sorted(int(path.name[10:-8]) for path in Path("experiment/ckpt").glob("iteration_*"))
    assert (len(numbered), numbered[-1], Path("experiment/ckpt/ckpt_best.pth.tar").exists()) == (
        2,
        len(steps),
        True,
    )


@pytest.mark.ranks(2, 3, via=["mpi"])
@pytest.mark.parametrize("task", ["cartpole.config.cartpole_dqn", "pendulum.config.pendulum_sac"])
def test_di_engine(task, batches):
    from ding.entry import serial_pipeline

    config, create = configuration(f"dizoo.classic_control.{task}_config")
    config.env.pop("replay_path", None)
    config.policy.update(random_collect_size=0)
    config.policy.learn.update(batch_size=16, update_per_collect=2)
    hvdrl.local("n_sample")
    config.policy.collect.n_sample = 20 if hvdrl.rank() else 6  # Rank 0's buffer is the last to be ready.
    with every_step_compared(at_least=6):
        policy = serial_pipeline([config, create], max_train_iter=6)
    assert_distinct([sample["obs"].tolist() for sample in batches[0]])
    assert_same_everywhere(policy._target_model.state_dict())
    hvdrl.barrier()
    assert (os.listdir(), Path("experiment/result.pkl").exists()) == (["experiment"], True)


def test_the_example_leaves_one_folder_and_one_run(launch, folder):
    (folder / "cartpole_efficientzero").mkdir()  # So that LightZero adds the time to the name.
    example = [ROOT / "examples/lightzero_cartpole.py", "--updates", "4"]
    ended = launch(*hvdrl_run(2), *example, tracking=True, timeout=300)
    assert (ended.code, ended.left, "HvdrlWarning" in ended.err) == (0, [], False), ended
    (experiment,) = folder.glob("cartpole_efficientzero_*")
    (run,) = tracking.runs(folder)
    assert (run.info.status, run.data.params["ding.exp_name"]) == ("FINISHED", experiment.name)
    assert {"learner_iter/total_loss_avg", "hvdrl/episode_return"} <= run.data.metrics.keys()
    load = "import torch; assert torch.load(sys.argv[1], weights_only=False)['model']"
    assert (
        launch(sys.executable, "-c", WITHOUT_HVDRL + load, tracking.artifact(run, "model.pth.tar")).code == 0
    )


@pytest.mark.ranks(2, via=["mpi"], job=False)
@pytest.mark.parametrize("buffers", [False, True])
def test_lightzero_resumes(buffers, monkeypatch):
    from lzero.entry import train_muzero
    from lzero.mcts import EfficientZeroGameBuffer

    def sample(buffer, size, policy):
        moments = [state["exp_avg"] for state in policy._optimizer.state.values()]
        state = [*map(bits, [*policy._model.parameters(), *policy._target_model.parameters(), *moments])]
        seen.append((state, policy._target_model._update_count, buffer.num_of_collected_episodes))
        if len(seen) == 5:
            signal_last_rank()
        return original(buffer, size, policy)

    def train():
        config, create = configuration("zoo.classic_control.cartpole.config.cartpole_efficientzero_config")
        create.env_manager.type = "base"
        config.policy.update(
            collector_env_num=2, evaluator_env_num=1, n_episode=2, num_simulations=2, batch_size=8
        )
        hvdrl.forget(seen)
        config.policy.update(update_per_collect=2, target_update_freq=3)
        config.policy.model.update(latent_state_dim=16, lstm_hidden_size=16)
        return [*map(bits, train_muzero([config, create], max_train_iter=8)._model.parameters())]

    original, seen = EfficientZeroGameBuffer.sample, []
    monkeypatch.setattr(EfficientZeroGameBuffer, "sample", sample)
    preempted(train, checkpoint_dir="first", checkpoint_every=1, checkpoint_buffers=buffers)
    (state, count, episodes), seen = seen[-1], []
    weights = hvdrl.distribute(train, checkpoint_dir=moved())()
    assert (len(seen), seen[0][:2], seen[0][2] > episodes) == (4, (state, count), buffers)
    assert (hvdrl.distribute(train, checkpoint_dir=moved("second", "third"))(), len(seen)) == (weights, 4)


FILLING = """
import json, hvdrl
from lzero.entry import train_muzero
from lzero.mcts import MuZeroGameBuffer
from tests.separate.test_lightzero import configuration

buffers, build = [], MuZeroGameBuffer.__init__
MuZeroGameBuffer.__init__ = lambda self, cfg: buffers.append(self) or build(self, cfg)
config, create = configuration("zoo.classic_control.cartpole.config.cartpole_muzero_config")
create.env_manager.type = "base"
config.policy.update(collector_env_num=2, evaluator_env_num=1, n_episode=2, num_simulations=2, batch_size=8)
config.policy.update(update_per_collect=2, use_priority=True)
train_muzero([config, create], max_train_iter=4)
(replay,) = buffers
held = [
    [*replay.game_segment_buffer[number - replay.base_idx].obs_segment[step].tolist(), priority]
    for (number, step), priority in zip(replay.game_segment_game_pos_look_up, replay.game_pos_priorities, strict=True)
]
"""


def test_replay_is_dealt_out_on_another_number_of_ranks(launch, folder):
    before, after = held_after_each_launch(launch, folder, FILLING, [2, 3])
    assert (after, len(before) > 60) == (before, True)


def test_the_adapter_conforms():
    check_conformance("lzero", SCRIPTS / "with_lzero.py")
