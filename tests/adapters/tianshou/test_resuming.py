"""Tianshou's trainers resume, in the middle of an epoch too."""

import numpy as np
import pytest
import torch
from tianshou.algorithm.algorithm_base import OfflineAlgorithm
from tianshou.env import DummyVectorEnv

import hvdrl
from tests.adapters.tianshou.recipes import RECIPES, TASKS, recorded
from tests.adapters.tianshou.test_trainers import collector, run
from tests.resume.support import moved, preempted, signal_last_rank
from tests.support.models import bits

pytestmark = [pytest.mark.thorough, pytest.mark.ranks(via=["mpi"], job=False)]


def train(name, seen, stop_at=None):
    """`seen` gets the state before each update."""
    np.random.seed(0), torch.manual_seed(0)
    task, make = RECIPES[name]
    algorithm, envs = make(), DummyVectorEnv([TASKS[task]] * 2)
    envs.seed(1)
    source = recorded(task) if isinstance(algorithm, OfflineAlgorithm) else collector(algorithm, envs)
    update, best = algorithm.update, []

    def watched(*args, **kwargs):
        optimizers = [own._optim for part in algorithm.modules() for own in vars(part).get("_optimizers", ())]
        optimizers += [part._optim for part in algorithm.modules() if hasattr(part, "_optim")]
        moments = [state["exp_avg"] for optimizer in optimizers for state in optimizer.state.values()]
        counters = [getattr(algorithm, name, 0) for name in ("_iter", "_cnt")]
        seen.append(
            ([bits(each) for each in (*algorithm.parameters(), *moments)], counters, len(kwargs["buffer"]))
        )
        if len(seen) == stop_at:
            signal_last_rank()
        return update(*args, **kwargs)

    algorithm.update = watched
    hvdrl.forget(seen, best)
    tested = DummyVectorEnv([TASKS[task]])
    tested.seed(2)
    tests = {
        "test_collector": collector(algorithm, tested),
        "test_step_num_episodes": 1,
    }
    stats, _ = run(algorithm, source, save_best_fn=lambda _: best.append(len(seen)), **tests)
    return stats.update_step, list(map(bits, algorithm.parameters())), best


def test_offline_training_is_exact():
    preempted(train, "CQL", [], 4, checkpoint_dir="first", checkpoint_every=1)
    steps, weights, best = hvdrl.distribute(train, checkpoint_dir=moved())("CQL", seen := [])
    assert (len(seen), 0 in best, (steps, weights)) == (2, False, hvdrl.distribute(train)("CQL", [])[:2])
    assert hvdrl.distribute(train, checkpoint_dir=moved("second", "third"))("CQL", []) == (6, weights, [])
