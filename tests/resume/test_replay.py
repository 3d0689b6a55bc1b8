"""No transition is lost: not on another number of ranks, and not in a library's own file."""

import json
import pickle

import d3rlpy
import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from tianshou.data import Batch, PrioritizedVectorReplayBuffer, VectorReplayBuffer

import hvdrl
from tests.adapters.d3rlpy.support import buffer, record
from tests.support.processes import ROOT, hvdrl_run, write_script

pytestmark = pytest.mark.thorough
on_ranks = pytest.mark.ranks(2, via=["mpi"])

SCRIPT = """
import collections, json, d3rlpy, gymnasium as gym, numpy as np, stable_baselines3 as sb3, torch, hvdrl
from stable_baselines3.common.buffers import ReplayBuffer
from tianshou.env import DummyVectorEnv
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.objectives import ClipPPOLoss
from torchrl.trainers import trainers
from tests.adapters.d3rlpy.support import QUIET, create
from tests.adapters.torchrl.test_training import actor, pendulum, value
from tests.adapters.tianshou.recipes import RECIPES, TASKS
from tests.adapters.tianshou.test_trainers import collector, run

found = {}
model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=200, learning_starts=30, n_steps=2, seed=0).learn(40)
found["sb3"] = model.replay_buffer.observations[: model.replay_buffer.size()]

env = gym.make("Pendulum-v1", max_episode_steps=7)
replay = d3rlpy.dataset.create_fifo_replay_buffer(200, env=env)
create("SAC").fit_online(env, replay, n_steps=28, n_steps_per_epoch=28, **QUIET)
found["d3rlpy"] = [own.observations[index] for own, index in replay.buffer]

algorithm = RECIPES["DQN"][1]()
run(algorithm, source := collector(algorithm, DummyVectorEnv([TASKS[RECIPES["DQN"][0]]] * 2)))
found["tianshou"] = source.buffer.obs[source.buffer.sample_indices(0)]

loss = ClipPPOLoss(policy := actor(), value())
held = TensorDictReplayBuffer(storage=LazyTensorStorage(200), batch_size=8)
frames = Collector(pendulum(), policy, frames_per_batch=20, total_frames=40)
given = {"optimizer": torch.optim.Adam(loss.parameters()), "frame_skip": 1, "optim_steps_per_batch": 1}
trainer = trainers.Trainer(collector=frames, total_frames=40, loss_module=loss, progress_bar=False, **given)
trainers.ReplayBufferTrainer(held, flatten_tensordicts=True).register(trainer)
trainer.train()
found["torchrl"] = held[:]["observation"].numpy()

queue, small, losses = collections.deque(maxlen=99), ReplayBuffer(15, env.observation_space, env.action_space), []
for step in hvdrl.resumable(10):
    queue.append((np.random.rand(3), 1.0, np.random.rand(3)))
    small.add(np.array([step, hvdrl.rank(), 0]), np.zeros(3), np.zeros(1), 0, False, [{}])
    losses.append([step])
found |= {"queue": [row[0] for row in queue], "small": small.observations[: small.size()], "losses": losses}
ranks = hvdrl.gather({name: [np.ravel(row).tolist() for row in rows] for name, rows in found.items()})
open("found.json", "w").write(json.dumps(ranks))
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_replay_is_dealt_out_on_another_number_of_ranks(launch, folder, ranks):
    def held(count):
        flags = "--checkpoint-dir", "saved", write_script(folder, SCRIPT)
        ended = launch(*hvdrl_run(count), *flags, env={"PYTHONPATH": str(ROOT)}, timeout=240)
        assert ended.code == 0, ended
        found = json.loads((folder / "found.json").read_text())
        return (
            {name: sorted(row for own in found for row in own[name]) for name in found[0]},
            found,
            ended.err,
        )

    (before, _, _), (after, each, said) = held(2), held(ranks)
    assert list(map(len, before.values())) == [80, 48, 128, 80, 20, 20, 20]
    for name in ("sb3", "d3rlpy", "tianshou", "torchrl", "queue"):
        assert after[name] == before[name], name
        assert max(len(own[name]) for own in each) <= len(before[name]) / ranks + 4
    assert [own["losses"] for own in each] == [[[step] for step in range(10)]] * ranks
    if ranks == 1:
        assert (len(after["small"]), min(after["small"])[0], "the oldest 5 transitions" in said) == (
            15,
            2,
            True,
        )
        assert len(list(folder.glob("saved/kept-2ranks-loop*/rank1.state"))) == 5


DIVIDED = """
import json, os, stable_baselines3 as sb3, hvdrl
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tianshou.env import DummyVectorEnv
from tests.adapters.tianshou.recipes import RECIPES, TASKS
from tests.adapters.tianshou.test_trainers import collector, run

turns, found = int(os.environ["TURNS"]), []
envs = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 3), 2))
if os.environ["NAME"] == "Tianshou":
    algorithm = RECIPES["DQN"][1]()
    source = collector(algorithm, DummyVectorEnv([TASKS["discrete"]] * 3))
    run(algorithm, source, collection_step_num_env_steps=12, epoch_num_steps=24, max_epochs=turns)
    found = [algorithm._iter, hvdrl.sum(len(source.buffer))]
elif os.environ["NAME"] == "PPO":
    model = sb3.PPO("MlpPolicy", envs, n_steps=8, batch_size=12, n_epochs=1).learn(24 * turns)
    found = [model._n_updates, model.num_timesteps]
else:
    model = sb3.DQN("MlpPolicy", envs, buffer_size=600, learning_starts=0, train_freq=4).learn(36 * turns)
    found = [model._n_updates, hvdrl.sum(3 * model.replay_buffer.size())]
open("found.json", "w").write(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "each"), [("PPO", [1, 24]), ("DQN", [3, 36]), ("Tianshou", [2, 24])])
def test_divided_environments_go_on_on_another_number_of_ranks(launch, folder, name, each):
    flags = "--split", "--checkpoint-dir", "saved", write_script(folder, DIVIDED)
    for turns, ranks in enumerate([2, 1, 3], 1):
        ended = launch(
            *hvdrl_run(ranks), *flags, env={"PYTHONPATH": str(ROOT), "TURNS": str(turns), "NAME": name}
        )
        assert (ended.code, "resumed" in ended.err) == (0, turns > 1), ended
        assert json.loads((folder / "found.json").read_text()) == [turns * own for own in each]


def rows(found):
    return sorted(row.tobytes() for row in found)


def in_job(own):
    return sorted(row for part in hvdrl.gather(rows(own)) for row in part)


class Goals(gym.Env):
    box = gym.spaces.Box(-9, 9, (1,))
    observation_space = gym.spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.age = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.age += 1
        seen = {"observation": np.random.rand(1), "achieved_goal": [self.age], "desired_goal": [9]}
        return {key: np.float32(value) for key, value in seen.items()}, 0.0, False, self.age == 5, {}

    def compute_reward(self, achieved, desired, info):
        return (desired - achieved)[:, 0]


@on_ranks
@pytest.mark.parametrize("hindsight", [False, True])
def test_stable_baselines3_saves_all_ranks_transitions(hindsight):
    def held(replay):
        return (replay.observations["observation"] if hindsight else replay.observations)[: replay.size()]

    given = {"replay_buffer_class": sb3.HerReplayBuffer} if hindsight else {}
    task = ("MultiInputPolicy", Goals()) if hindsight else ("MlpPolicy", "CartPole-v1")
    model = sb3.DQN(*task, buffer_size=30, learning_starts=99, **given).learn(32)
    before = in_job(held(model.replay_buffer))
    model.save_replay_buffer("replay.pkl")
    with open("replay.pkl", "rb") as file:
        assert (rows(held(pickle.load(file))), len(set(before))) == (before, 60)
    model.load_replay_buffer("replay.pkl")
    assert (in_job(held(model.replay_buffer)), model.replay_buffer.buffer_size) == (before, 30)
    batch = model.replay_buffer.sample(200)
    assert not hindsight or batch.rewards.min() >= 0  # Each goal is from later in the same episode.


@on_ranks
def test_a_rank_may_save_alone():
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=30, learning_starts=99).learn(8)
    if hvdrl.is_main():
        with pytest.warns(hvdrl.HvdrlWarning, match="Only this rank has saved"):
            model.save_replay_buffer("replay.pkl")
    hvdrl.barrier()
    with open("replay.pkl", "rb") as file:
        assert pickle.load(file).size() == 8


@on_ranks
def test_d3rlpy_saves_each_episode_once():
    replay, own = buffer(common := record()), np.full((4, 3), hvdrl.rank(), np.float32)
    count = len(replay.episodes)
    replay.append_episode(d3rlpy.dataset.Episode(own, own[:, :1], own[:, :1], True))
    with open("replay.h5", "w+b") as file:
        replay.dump(file)
    hvdrl.barrier()
    if hvdrl.is_main():
        with open("replay.h5", "rb") as file:
            episodes = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer()).episodes
        assert sorted(e.observations[0, 0] for e in episodes if e.size() == 4) == [0, 1], common
        assert len(episodes) == count + 2


@on_ranks
@pytest.mark.parametrize("prioritized", [False, True])
def test_tianshou_saves_all_ranks_transitions(prioritized):
    replay = (
        PrioritizedVectorReplayBuffer(10, 2, alpha=1, beta=1) if prioritized else VectorReplayBuffer(10, 2)
    )
    for step in range(7):
        obs, no = np.array([[step, hvdrl.rank(), env] for env in range(2)]), np.zeros(2, bool)
        replay.add(Batch(obs=obs, act=[0, 0], rew=[0, 0], terminated=no, truncated=no, obs_next=obs))
    replay.save_hdf5("replay.h5")
    loaded = type(replay).load_hdf5("replay.h5")
    found = loaded.sample_indices(0)
    assert (rows(loaded.obs[found]), len(found)) == (in_job(replay.obs), 20)
    assert (loaded.obs[loaded.next(found), 1:] == loaded.obs[found, 1:]).all()
    assert len(loaded.sample(8)[0]) == 8
