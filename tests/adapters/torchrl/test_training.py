"""TorchRL's losses, collectors, statistics and `Trainer`."""

import os

import pytest
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import collectors, envs, objectives, trainers
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ValueOperator, value_norm
from torchrl.record import CSVLogger

import hvdrl
from tests.adapters.torchrl.recipes import Pendulum, acted, actor, build, value
from tests.resume.support import moved, preempted, signal_last_rank
from tests.support.models import assert_distinct, assert_same_everywhere, bits, of_rank
from tests.support.watching import every_step_compared

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
on_ranks = pytest.mark.ranks(via=["mpi"])

LOSSES = [
    name
    for name in objectives.__all__
    if objectives.LossModule in getattr(getattr(objectives, name), "__mro__", ())[1:]
    if name != "ExponentialQuadraticCost"  # It has no parameters.
]


def descend(loss, optimizer, batch):
    result = loss(batch)
    result = result if isinstance(result, TensorDictBase) else result[0]
    optimizer.zero_grad()
    sum(part.sum() for key, part in result.items() if key.startswith("loss")).backward()
    optimizer.step()


def pendulum(*transforms, length=10):
    return envs.TransformedEnv(Pendulum(), envs.Compose(envs.StepCounter(length), *transforms))


@on_ranks
@pytest.mark.parametrize("name", LOSSES)
def test_ranks_see_different_data_and_hold_one_model(name):
    loss, make_batch = build(name)
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.01)
    with every_step_compared(), hvdrl.training():
        for _ in range(3):
            batch = make_batch()
            assert_distinct([x.tolist() for x in batch.values(True, True) if x.is_floating_point()])
            descend(loss, optimizer, batch)
    assert_same_everywhere(list(loss.parameters()))


def train_ddpg(env):
    policy = TensorDictModule(MLP(3, 1, num_cells=[8]), ["observation"], ["action"])
    loss = objectives.DDPGLoss(policy, ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"]))
    collector = collectors.Collector(env, policy, frames_per_batch=20, total_frames=80)
    collector.set_seed(1)
    optimizer, targets = torch.optim.Adam(loss.parameters()), objectives.SoftUpdate(loss, tau=0.1)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
    for batch in collector:
        replay.extend(batch.flatten())
        descend(loss, optimizer, replay.sample())
        targets.step()
    collector.shutdown()
    return loss, replay


@pytest.mark.ranks(via=["mpi"], batch="split")
@pytest.mark.parametrize("parallel", [False, True])
def test_a_collector_and_a_replay_buffer(parallel):
    with every_step_compared():
        loss, replay = train_ddpg(
            envs.ParallelEnv(2, Pendulum, mp_start_method="fork") if parallel else Pendulum()
        )
    assert (len(replay), len(replay["observation"].unique(dim=0)), len(replay.sample())) == (80, 80, 4)
    assert_same_everywhere(list(loss.target_value_network_params.values(True, True)))


@on_ranks
@pytest.mark.parametrize("new_api", [False, True])
def test_vec_norm_is_pooled_and_stacked_frames_are_not(new_api):
    norm = envs.VecNorm(["observation"], ["normalised"], decay=1.0, new_api=new_api)
    frames = envs.CatFrames(2, -1, ["observation"], ["stacked"])
    _, replay = train_ddpg(pendulum(norm, frames, length=1000))
    hvdrl.assert_in_sync()
    everything = torch.cat(hvdrl.gather(replay["next", "observation"][:80]))
    assert_same_everywhere([norm.loc["observation"]])
    # Up to three resets count too, beside each rank's 80 steps, and their values are at most 1.
    torch.testing.assert_close(norm.loc["observation"], everything.mean(0), rtol=0.04, atol=0.04)
    assert_distinct([buffer.tolist() for buffer in frames.buffers()])


@on_ranks
def test_a_transform_inside_another_module_keeps_its_own_state():
    frames = envs.CatFrames(2, -1, ["observation"], ["stacked"])
    env, net = pendulum(frames), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    env.reset()
    (stack,) = frames.buffers()
    stack.fill_(10 + hvdrl.rank())
    for _ in range(20):
        stack.add_(1 + hvdrl.rank() / 2)  # As smoothly as a moving average.
        net(torch.randn(1)).backward()
        optimizer.step()
    hvdrl.assert_in_sync()
    assert stack.tolist() == [of_rank(30, 41)] * 6


@on_ranks
@pytest.mark.parametrize("kind", ["PopArtValueNorm", "RunningValueNorm", "PercentileValueNorm"])
def test_value_norms_see_the_targets_of_all_ranks(kind):
    def updated(*targets):
        norm = getattr(value_norm, kind)()
        norm.update(torch.tensor(targets)[:, None])
        return dict(norm.state_dict())

    ours = updated(*of_rank([0.0, 2.0], [10.0, 12.0, 14.0]))
    torch.testing.assert_close(ours, hvdrl.main_only(updated)(0.0, 2.0, 10.0, 12.0, 14.0), rtol=0, atol=0)


@on_ranks
def test_the_kl_penalty_follows_the_mean_kl():
    policy = actor()
    loss = objectives.KLPENPPOLoss(policy, value(), beta=1.0)
    batch = acted(policy, 8)
    batch["loc"] += of_rank(0.0, 1.0)  # Rank 0 alone would halve beta.
    loss(batch)
    assert loss.beta.item() == 2


@pytest.mark.ranks(usual=["mpi2"])
def test_a_trainer_that_one_rank_stops(monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "torch")
    policy = actor()
    loss = objectives.ClipPPOLoss(policy, value())
    trainer = trainers.Trainer(
        collector=collectors.Collector(
            pendulum(length=of_rank(4, 7)), policy, frames_per_batch=20, total_frames=200
        ),
        total_frames=200,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        clip_norm=0.1,
        logger=CSVLogger(f"run{os.getpid()}", "logs"),
        log_interval=0,
        save_trainer_file="trainer.pt",
    )
    rewards = trainers.RewardNormalizer(decay=1.0)
    rewards.register(trainer)
    stop_at = of_rank(1000, 60)
    trainer.register_op("post_steps", lambda: trainer.collected_frames >= stop_at and trainer.request_stop())
    with every_step_compared() as steps:
        trainer.train()
    assert (len(steps), rewards._reward_stats["count"]) == (6, 120)
    assert_same_everywhere([rewards._reward_stats["std"]])
    assert (sorted(os.listdir()), len(os.listdir("logs"))) == (["logs", "trainer.pt"], 1)


def test_one_process_is_the_plain_library():
    def seeded():
        torch.manual_seed(0)
        env = pendulum(envs.VecNormV2(["observation"]))
        env.set_seed(0)
        loss, _ = train_ddpg(env)
        return list(loss.parameters()), torch.rand(1)

    torch.testing.assert_close(hvdrl.distribute(seeded, tracking=False)(), seeded(), rtol=0, atol=0)


@pytest.mark.ranks(via=["mpi"], job=False)
@pytest.mark.parametrize("buffers", [False, True])
def test_the_trainer_resumes(buffers):
    def train(stop_at=None):
        def note(*_):
            moments = [state["exp_avg"] for state in optimizer.state.values()]
            seen[trainer.collected_frames] = list(map(bits, [*loss.parameters(), *moments])), len(replay)
            if trainer.collected_frames == stop_at:
                signal_last_rank()

        torch.manual_seed(0)
        policy, replay = actor(), TensorDictReplayBuffer(storage=LazyTensorStorage(200), batch_size=8)
        loss = objectives.ClipPPOLoss(policy, value())
        optimizer, seen = torch.optim.Adam(loss.parameters()), {}
        source = collectors.Collector(pendulum(), policy, frames_per_batch=20, total_frames=100)
        source.set_seed(0), source.reset()
        trainer = trainers.Trainer(
            collector=source,
            total_frames=100,
            frame_skip=1,
            optim_steps_per_batch=2,
            loss_module=loss,
            optimizer=optimizer,
            progress_bar=False,
        )
        trainers.ReplayBufferTrainer(replay, flatten_tensordicts=True).register(trainer)
        trainer.register_op("pre_steps_log", note)
        hvdrl.forget(seen)
        trainer.train()
        return seen, trainer._optim_count, list(map(bits, loss.parameters()))

    options = {"checkpoint_every": 20, "checkpoint_buffers": buffers}
    whole, *_ = hvdrl.distribute(train)()
    preempted(train, 60, checkpoint_dir="first", **options)
    seen, steps, weights = hvdrl.distribute(train, checkpoint_dir=moved(), **options)()
    assert (list(seen), steps, seen[80]) == ([80, 100], 10, (whole[80][0], 80 if buffers else 20))
    assert hvdrl.distribute(train, checkpoint_dir=moved("second", "third"))() == ({}, 10, weights)
