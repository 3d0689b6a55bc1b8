"""`fit` and `fitter` train one model on shards."""

import os

import d3rlpy
import numpy as np
import pytest
import torch
from d3rlpy import preprocessing
from d3rlpy.dataset import Episode

import hvdrl
from hvdrl.job import registry
from tests.adapters.d3rlpy.support import (
    QUIET,
    buffer,
    compare_ranks,
    create,
    record,
    spy_on_batches,
    tensors,
)
from tests.support.models import assert_distinct, of_rank, warnings_of, warns_on_main

pytestmark = pytest.mark.ranks(usual=["mpi2"])


def fit(algo, dataset, steps=4, **options):
    return algo.fit(dataset, n_steps=steps, n_steps_per_epoch=steps, **{**QUIET, **options})


@pytest.mark.parametrize("name", ["CQL", "SAC", "DDPG"])
@pytest.mark.ranks(2, 3, 4)
def test_every_tensor_is_identical_during_training(name):
    d3rlpy.seed(hvdrl.rank())
    algo = create(name, critic_optim_factory=d3rlpy.optimizers.AdamFactory(clip_grad_norm=0.1))
    batches, snapshots = spy_on_batches(algo), []

    def callback(algo, epoch, step):
        compare_ranks(algo)
        snapshots.append(tensors(algo))

    fit(algo, buffer(), callback=callback)
    assert len(snapshots) == 4
    assert_distinct(batches[0].observations.tolist())
    moved = {key.split(".")[0] for key, value in snapshots[0].items() if not value.equal(snapshots[-1][key])}
    assert moved == set(vars(algo.impl.modules))


@pytest.mark.ranks(via=["gloo"], usual=[])
def test_a_gloo_launch():
    fit(create("CQL"), buffer(), callback=compare_ranks)


@pytest.mark.ranks(3)
def test_three_ranks_sample_disjoint_episodes_and_scale_by_all():
    episodes = record(9)
    owner = {row.tobytes(): number for number, episode in enumerate(episodes) for row in episode.observations}
    algo = create("SAC", batch_size=64, observation_scaler=preprocessing.StandardObservationScaler())
    batches, dataset = spy_on_batches(algo), buffer(episodes)
    fit(algo, dataset)
    seen = hvdrl.gather({owner[row.tobytes()] for batch in batches for row in batch.observations})
    assert sorted(number for own in seen for number in own) == list(range(9))
    whole = preprocessing.StandardObservationScaler()
    whole.fit_with_transition_picker(episodes, dataset.transition_picker)
    assert np.array_equal(algo.observation_scaler.std, whole.std)
    assert dataset.size() == 9


@pytest.mark.ranks(3)
def test_too_few_episodes():
    with pytest.raises(ValueError, match=r"2 episodes are too few .* 3 ranks .* shard=False"):
        fit(create("SAC"), buffer(record(2)))


def test_ranks_that_load_their_own_part_pool_the_scalers():
    parts = [record(5, seed=1), record(9, seed=2)]
    kinds = {
        "observation_scaler": preprocessing.StandardObservationScaler,
        "action_scaler": preprocessing.MinMaxActionScaler,
        "reward_scaler": preprocessing.StandardRewardScaler,
    }
    algo, dataset = create("SAC", **{role: kind() for role, kind in kinds.items()}), buffer(of_rank(*parts))
    fit(algo, dataset, callback=compare_ranks)
    for role, kind in kinds.items():
        whole = kind()
        whole.fit_with_transition_picker(parts[0] + parts[1], dataset.transition_picker)
        for name, value in vars(whole).items():
            if not name.startswith("_"):
                assert getattr(getattr(algo, role), name) == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("own_files", [False, True])
def test_a_shard_that_lacks_some_actions(own_files):
    def episode(actions):
        column = np.array(actions)[:, None]
        return Episode(np.float32(column + np.arange(2)), column, np.float32(column), True)

    episodes = [episode([0, 1, 2, 3, 3]), episode([0, 1, 1, 0])]
    algo = create("DQN")
    batches = spy_on_batches(algo)
    fit(algo, buffer([of_rank(*episodes)] if own_files else episodes), callback=compare_ranks)
    assert algo.action_size == 4
    assert max(batch.actions.max() for batch in batches) == of_rank(3, 1)


def test_evaluators_and_files_on_rank_0_and_the_same_metrics_everywhere():
    calls, losses = [], []

    def evaluator(algo, dataset):
        calls.append(dataset.size())
        return np.random.rand()

    algo = create("SAC")
    update = algo.update
    algo.update = lambda batch: (losses.append(update(batch)), losses[-1])[1]
    epochs = list(algo.fitter(buffer(), 6, 3, evaluators={"score": evaluator}, show_progress=False))
    assert calls == of_rank([12, 12], [])
    assert hvdrl.gather(epochs) == [epochs] * 2
    own = np.mean([loss["critic_loss"] for loss in losses[3:]])
    assert epochs[1][1]["critic_loss"] == pytest.approx(np.mean(hvdrl.gather(own)))
    (logs,) = os.listdir("d3rlpy_logs")
    assert {"model_6.d3", "critic_loss.csv", "score.csv", "params.json"} <= {
        *os.listdir(f"d3rlpy_logs/{logs}")
    }


def test_ones_own_picker_and_logger():
    class Picker(d3rlpy.dataset.BasicTransitionPicker):
        def __call__(self, episode, index):
            transition = super().__call__(episode, index)
            return type(transition)(**{**vars(transition), "reward": np.float32([42])})

    class Logger(d3rlpy.logging.NoopAdapter, d3rlpy.logging.NoopAdapterFactory):
        def write_metric(self, epoch, step, name, value):
            written.append(name)

        def create(self, *args, **kwargs):
            return self

    algo, written = create("DDPG"), []
    batches = spy_on_batches(algo)
    fit(algo, buffer(transition_picker=Picker()), logger_adapter=Logger(), callback=compare_ranks)
    assert {reward for batch in batches for reward in batch.rewards.flat} == {42}
    assert ("critic_loss" in written) == hvdrl.is_main()


def test_a_loaded_agent_goes_on_as_one_model():
    algo, dataset = create("CQL"), buffer()
    fit(algo, dataset)
    algo.save("agent.d3")
    loaded = d3rlpy.load_learnable("agent.d3")
    torch.testing.assert_close(tensors(loaded), tensors(algo), rtol=0, atol=0)
    fit(loaded, dataset, callback=compare_ranks)


def test_mixed_and_fifo_buffers():
    fifo = d3rlpy.dataset.create_fifo_replay_buffer(50, record(8, seed=1))
    algo = create("SAC")
    algo.build_with_dataset(fifo)
    batches = spy_on_batches(algo)
    fit(algo, d3rlpy.dataset.MixedReplayBuffer(fifo, buffer(), 0.5), callback=compare_ranks)
    first, second = hvdrl.gather({row.tobytes() for batch in batches for row in batch.observations})
    assert first.isdisjoint(second)


@pytest.mark.ranks(batch="split")
def test_split_takes_the_steps_of_one_process_on_the_same_samples():
    algo, dataset = create("DDPG", batch_size=16), buffer()
    algo.build_with_dataset(dataset)
    algo.save("start.d3")
    batches = spy_on_batches(algo)
    fit(algo, dataset, steps=10)
    ranks = hvdrl.gather([list(batch.transitions) for batch in batches])
    assert len(ranks[0][0]) == 8

    @hvdrl.main_only
    def alone():
        twin = d3rlpy.load_learnable("start.d3")
        for first, second in zip(*ranks, strict=True):
            twin.update(d3rlpy.dataset.TransitionMiniBatch.from_transitions(first + second))
        return tensors(twin)

    torch.testing.assert_close(tensors(algo), alone(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("how", ["fit", "fitter", "break"])
@pytest.mark.ranks(via=["mpi"])
def test_each_turn_of_a_loop_holds_out_the_same_episodes(how):
    episodes, held_out = record(), []
    for _ in range(3):
        order = np.random.permutation(len(episodes)).tolist()
        held_out.append(order[8:])
        algo, dataset = create("DDPG"), buffer([episodes[number] for number in order[:8]])
        if how == "fit":
            fit(algo, dataset)
            continue
        for epoch, _ in algo.fitter(dataset, 4, 2, **QUIET):
            assert len(set(hvdrl.gather(np.random.rand()))) == 2 or epoch == 1
            if how == "break":
                break
    assert hvdrl.gather(held_out) == [held_out] * 2
    assert len(set(map(tuple, held_out))) == 3


@pytest.mark.ranks(via=["mpi"], job=False)
def test_episodes_that_overlap_and_an_option_without_effect():
    def train(declare):
        fit(create("DDPG"), declare(buffer(record()[3 * hvdrl.rank() :][:8])))

    with pytest.raises(hvdrl.SyncError, match="episodes overlap without being equal: rank 1 has 62%"):
        hvdrl.distribute(train)(lambda dataset: dataset)
    assert warnings_of(train, hvdrl.local)[0] == []


def test_what_is_refused():
    with pytest.raises(
        hvdrl.UnsupportedError, match=r"enable_ddp=True cannot be used.* Remove that argument"
    ):
        d3rlpy.algos.SACConfig().create(enable_ddp=True)
    with pytest.raises(hvdrl.SetupError, match="asks for cuda:0, but torch finds no GPU"):
        d3rlpy.algos.SACConfig().create(device=True)
    with warns_on_main("trains nothing"):
        create("SAC").fit(buffer(), n_steps=5, **QUIET)


@pytest.mark.ranks(job=False)
def test_an_untested_version_warns_and_trains(monkeypatch):
    monkeypatch.setattr(d3rlpy, "__version__", "2.3.0")
    monkeypatch.setattr(registry, "_warned", set())
    train = hvdrl.distribute(lambda: create("SAC").fit(buffer(), 4, 2, callback=compare_ranks, **QUIET))
    with warns_on_main(r"2\.3\.0 is installed\. Run: pip install 'd3rlpy>=2\.6,<2\.9'"):
        assert len(train()) == 2


@pytest.mark.parametrize("name", ["CQL", "SAC", "DDPG", "TD3"])
@pytest.mark.filterwarnings("ignore:All ranks computed exactly the same")
def test_the_speed_ups_leave_every_bit_unchanged(name):
    """Two ranks on the same samples average two equal gradients, which is exact."""

    def train():
        with hvdrl.same_random():
            d3rlpy.seed(0)
            encoder = d3rlpy.models.VectorEncoderFactory([67, 33])
            adamw = d3rlpy.optimizers.AdamWFactory(weight_decay=0.1, amsgrad=True)
            algo, dataset = create(name, critic_encoder_factory=encoder, actor_optim_factory=adamw), buffer()
            algo.build_with_dataset(dataset)
            for _ in range(10):
                algo.update(dataset.sample_transition_batch(8))
        assert algo.impl.q_function_optim.param_groups[0]["foreach"] is None
        return tensors(algo)

    torch.testing.assert_close(train(), hvdrl.main_only(train)(), rtol=0, atol=0)
