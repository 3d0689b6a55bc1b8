"""A checkpoint holds all that a loop has changed, with nothing named."""

import copy
import dataclasses
import enum
import itertools
import logging
import math
import random
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import hvdrl
from tests.resume.support import interrupted, moved, preempted, signal_last_rank
from tests.support.models import bits

pytestmark = pytest.mark.ranks(2, via=["mpi"], job=False)
SCORES = [1, 9, 2, 3, 4, 1]
Transition = namedtuple("Transition", "before after")
Phase = enum.Enum("Phase", "EARLY LATE")


@dataclasses.dataclass(slots=True)
class Episode:
    rewards: list
    previous: object = None


class Agent:
    """It has a `reset` and a `step`, a handle, and a `state_dict` that leaves out most of it."""

    built = 0

    def __init__(self):
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Linear(3, 1))
        self.target, self.late = copy.deepcopy(self.net), hvdrl.local(nn.LazyLinear(2))
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)
        self.memory, self.table = deque(maxlen=3), np.zeros((700, 2))
        self.column, self.noise, self.log = self.table[:, 1], None, logging.getLogger("agent")
        self.lock, self.phase = threading.Lock(), Phase.EARLY

    def reset(self): ...

    def state_dict(self):
        return self.net.state_dict()

    def step(self, number):
        self.noise = self.noise or np.random.default_rng(random.randrange(99))
        self.memory.append(Transition(torch.randn(4, 2), self.noise.random(2)))
        self.column[number] += self.noise.random()
        self.late(torch.ones(5))
        (self.net(random.choice(self.memory).before) - self.table.sum()).square().mean().backward()
        if number % 2:  # Gradients accumulate across the checkpoint.
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.target[2].weight.data.lerp_(self.net[2].weight.data, 0.5)
        self.phase = Phase.LATE if number == 1 else self.phase
        Agent.built += 1


def everything(stop_at):
    global highest
    random.seed(0), torch.manual_seed(0)
    agent, Agent.built, highest, best, episode = Agent(), 0, 0, -math.inf, None
    visits, recent, counts, seen = defaultdict(list), OrderedDict(a=1, b=2), Counter(), set()
    ticket, turns, table, calls = itertools.count(), iter([5, 6, 7, 8, 9, 10]), pd.DataFrame({"x": [0.0]}), 0

    def count():
        nonlocal calls
        calls += next(ticket) * next(turns)

    for step in tqdm(hvdrl.resumable(6), disable=True):
        agent.step(step)
        count()
        improved = SCORES[step] > best
        if improved:
            best, best_step, weights = SCORES[step], step, copy.deepcopy(agent.net[2])
        highest = max(highest, SCORES[step])
        episode = Episode([step], episode)
        visits[step % 2, "key"].append(episode)
        recent.move_to_end("ab"[step % 2])
        counts[np.int64(step % 3)] += 1
        seen.add(Path(str(step)))
        table.loc[0, "x"] += step
        (step for _ in "a temporary that cannot be saved")
        if step == stop_at:
            signal_last_rank()
    assert visits[1, "key"][-1] is episode and episode.previous.previous is visits[1, "key"][-2]
    assert agent.column.base is agent.table
    modules = (agent.net, agent.target, agent.late, weights)
    tensors = [bits(tensor) for module in modules for tensor in module.state_dict().values()]
    plain = best, best_step, highest, calls, episode, list(recent), counts, seen, agent.phase, Agent.built
    return tensors, plain, agent.table.tolist(), table.loc[0, "x"]


@pytest.mark.parametrize("stop_at", [2, 3])
def test_every_kind_of_state_comes_back(stop_at):
    whole, resumed = interrupted(everything, stop_at, every=1)
    assert (resumed, resumed[1][:2]) == (whole, (9, 1))
    assert hvdrl.distribute(everything, checkpoint_dir=moved("second", "third"))(None) == whole


def test_what_the_loop_has_not_changed_is_this_launchs():
    def loop(limit, stop_at=None):
        settings, launch, clock = {"limit": limit, "epsilon": 1.0}, [], time.monotonic()
        turns = 0
        hvdrl.forget(launch, "turns")
        for step in hvdrl.resumable(4):
            settings["epsilon"] /= 2
            launch.append(clock)
            turns += 1
            clock = time.monotonic()
            if step == stop_at:
                signal_last_rank()
        return settings, len(launch), turns, launch[0]

    preempted(loop, 9, 1, checkpoint_dir="first", checkpoint_every=1)
    began = time.monotonic()
    *found, first = hvdrl.distribute(loop, checkpoint_dir=moved())(20)
    assert (found, first > began) == ([{"limit": 20, "epsilon": 1 / 16}, 2, 2], True)


class Holder:
    def __init__(self):
        self.source = iter(DataLoader(range(99)))

    def __next__(self):
        return next(self.source)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (Holder, r"generator at stream.source._sampler_iter.*hvdrl.forget\('source'\)"),
        (lambda: iter(DataLoader(range(99))), r"hvdrl.forget\('stream'\).*\n.*hvdrl.cycle\(loader\)"),
        (lambda: (number for number in range(99)), r"generator at stream\. .*hvdrl.forget\('stream'\)"),
    ],
)
def test_what_cannot_be_saved_raises_in_the_first_steps(make, text):
    def loop(*names):
        stream = make()
        hvdrl.forget(taken, *names)
        for step in hvdrl.resumable(50):
            next(stream)
            taken.append(step)

    taken = []
    with pytest.raises((hvdrl.CheckpointError, hvdrl.RankFailedError), match=text):
        hvdrl.distribute(loop, checkpoint_dir="first")()
    assert taken == [0]
    hvdrl.distribute(loop, checkpoint_dir=moved())("stream")
    assert len(taken) == 51


def test_an_object_can_say_what_its_state_is():
    class Counting:
        def __init__(self):
            self.load_state_dict({"last": -1})

        def __next__(self):
            self.last = next(self.numbers)
            return self.last

        def state_dict(self):
            return {"last": self.last}

        def load_state_dict(self, state):
            self.last, self.numbers = state["last"], (number for number in range(state["last"] + 1, 99))

    def loop(stop_at):
        hvdrl.remember(counting=(counting := Counting()))
        seen = []
        for step in hvdrl.resumable(4):
            seen.append(next(counting))
            if step == stop_at:
                signal_last_rank()
        return seen

    assert interrupted(loop, 1, every=1) == ([0, 1, 2, 3],) * 2


def test_only_what_is_new_is_written_and_what_all_ranks_hold_is_written_once():
    def loop():
        frames, net = np.zeros((48, 1 << 20), np.uint8), nn.Linear(1024, 2048, bias=False)
        optimizer = torch.optim.SGD(net.parameters())  # noqa: F841 - It makes the model that of all ranks.
        for step in hvdrl.resumable(steps):
            frames[8 * step : 8 * step + 8] = np.random.default_rng([step, hvdrl.rank()]).integers(
                256, size=(8, 1 << 20), dtype=np.uint8
            )
        return int(frames.sum(dtype=np.int64)), bits(net.weight)

    def megabytes(path, old=()):
        return round(sum(own.stat().st_size for own in path.glob("*.pack") if own.name not in old) / 2**20)

    steps = 2
    first = hvdrl.distribute(loop, checkpoint_dir="first", checkpoint_every=1)()
    assert hvdrl.distribute(loop, checkpoint_dir=moved())() == first
    steps = 3
    hvdrl.distribute(loop, checkpoint_dir=moved("second", "third"))()
    one, two, three = sorted(Path("third").glob("loop*"))
    new = [megabytes(path, {own.name for own in old.iterdir()}) for old, path in [(one, two), (two, three)]]
    assert (megabytes(one), new) == (8 + 2 * 9, [16, 16])  # One block of each rank's is all zeros.
