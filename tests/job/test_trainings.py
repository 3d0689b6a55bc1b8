"""Trainings end, and between them the ranks draw what one process would."""

import copy
import json
import random
import sys
import types
from random import randint

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hvdrl
from tests.support.models import assert_agreed, assert_distinct, assert_same_everywhere, mlp
from tests.support.processes import horovodrun, hvdrl_run, write_script

on_ranks = pytest.mark.ranks(2, 3, via=["mpi"])


def step(net, optimizer):
    optimizer.zero_grad()
    net(torch.randn(4, net[0].in_features, dtype=torch.float64)).square().mean().backward()
    optimizer.step()
    return torch.rand(1, dtype=torch.float64).item(), np.random.rand()


def fit(net, steps=3):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    seen = []
    while len(seen) < steps:
        seen.append(step(net, optimizer))
    return seen


def assert_as_alone(experiment):
    """It returns what it drew between its trainings, and what during them."""
    between, during = experiment()
    assert between == hvdrl.main_only(experiment)()[0]
    everything = [value for own in hvdrl.gather(np.ravel(during).tolist()) for value in own]
    assert len(set(everything)) == len(everything) > 0


@on_ranks
def test_generations_with_no_seed_in_between():
    def evolve():
        random.seed(0)
        widths, during = [4], []
        for _ in range(4):
            net = mlp(3, widths[-1], 1)
            optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
            for _ in range(3):
                during.append(step(net, optimizer))
            widths.append(widths[-1] + random.randint(1, 32))
        return widths, during

    assert_as_alone(evolve)


@pytest.mark.parametrize("steps", [1, 3])
@on_ranks
def test_a_loop_over_seeds(steps):
    def sweep():
        between, during = [], []
        for seed in range(3):
            torch.manual_seed(seed)
            np.random.seed(seed)
            between.append([torch.randperm(20).tolist(), np.random.permutation(20).tolist()])
            between.append(np.random.default_rng(seed).random())
            net = mlp(3, 1)
            between.append(net[0].weight.tolist())
            during += fit(net, steps) if steps > 1 else [step(net, torch.optim.SGD(net.parameters()))]
        return between, during

    assert_as_alone(sweep)


DRAWS = {
    "numpy": lambda own: np.random.permutation(30).tolist(),
    "torch": lambda own: torch.randperm(30).tolist(),
    "by_name": lambda own: randint(0, 10**9),
    "default_rng": lambda own: own[0].permutation(30).tolist(),
    "RandomState": lambda own: own[1].normal(size=3).tolist(),
    "Random": lambda own: own[2].sample(range(30), 9),
    "Generator": lambda own: torch.randperm(30, generator=own[3]).tolist(),
}


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.ranks(via=["mpi"])
def test_folds_from_a_stream_that_the_training_uses_too(kind):
    own = (
        np.random.default_rng(0),
        np.random.RandomState(0),
        random.Random(0),
        torch.Generator().manual_seed(0),
    )
    folds, during = [], []
    for _ in range(3):
        folds.append(DRAWS[kind](own))
        net = mlp(3, 1)
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(2):
            net(torch.zeros(3).double())
            during.append(DRAWS[kind](own))
            step(net, optimizer)
    assert_agreed(folds)
    assert len(set(map(repr, folds))) == 3
    assert len({repr(value) for values in hvdrl.gather(during) for value in values}) == 12


@on_ranks
def test_folds_of_one_model_that_is_reset():
    net = mlp(3, 1)
    first, folds = copy.deepcopy(net.state_dict()), []
    for _ in range(4):
        folds.append(np.random.permutation(20).tolist())
        net.load_state_dict(first)
        assert_distinct(fit(net))
    assert_agreed(folds)


@on_ranks
def test_one_model_with_a_new_optimizer_in_each_iteration_is_one_training():
    net, collected = mlp(3, 1), []
    for _ in range(5):
        collected.append(np.random.rand())
        fit(net)
    kinds = [len(set(column)) for column in zip(*hvdrl.gather(collected), strict=True)]
    assert kinds == [1, 1, *[hvdrl.size()] * 3]


class Simulator:
    def reset(self): ...

    def step(self): ...


@pytest.mark.parametrize("use", ["simulator", "vector", "loader", "module"])
@pytest.mark.ranks(via=["mpi"])
def test_the_ranks_part_when_experience_begins(use):
    net, simulator, envs = mlp(3, 1), Simulator(), gym.make_vec("Pendulum-v1", vectorization_mode="sync")
    uses = {
        "simulator": lambda: simulator.step(),
        "vector": lambda: envs.reset(),
        "loader": lambda: next(iter(DataLoader([1]))),
        "module": lambda: net(torch.zeros(3).double()),
    }
    uses[use]()
    optimizer = torch.optim.SGD(net.parameters())
    uses["module"]()
    assert_agreed(random.random())
    assert b"hvdrl" not in cloudpickle.dumps(vars(Simulator)["step"])
    for _ in range(2):
        uses[use]()
        assert_distinct(random.random())
        optimizer.step()
    uses[use]()
    assert_agreed(random.random())


@on_ranks
def test_no_number_is_drawn_twice():
    drawn = []
    for _ in range(3):
        drawn += [*fit(mlp(3, 1)), [torch.rand(1, dtype=torch.float64).item(), np.random.rand()]]
    everything = [value for own in hvdrl.gather(drawn) for pair in own for value in pair]
    assert len(set(everything)) == 2 * 3 * (3 * hvdrl.size() + 1)


@on_ranks
def test_a_small_training_inside_a_large_one_does_not_end_it():
    net = mlp(3, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(3):
        step(net, optimizer)
        fit(mlp(3, 1))
        assert_distinct(np.random.rand())
    assert_agreed(np.random.rand())


@on_ranks
def test_a_seed_for_each_step_keeps_the_ranks_apart():
    net = mlp(3, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for number in range(3):
        torch.manual_seed(number)
        assert_distinct(step(net, optimizer)[0])


@on_ranks
def test_a_seed_for_each_fold_of_one_optimizer_is_shared():
    net = mlp(3, 1)
    optimizer = torch.optim.SGD(net.parameters())
    step(net, optimizer)
    for fold in range(3):
        np.random.seed(fold)
        assert np.random.rand() == np.random.RandomState(fold).rand()
        assert_agreed(np.random.rand())
        for _ in range(2):
            assert_distinct(step(net, optimizer))


@pytest.mark.ranks(2, 3, via=["mpi", "gloo"], check_every=4)
def test_turns_in_which_the_ranks_take_different_numbers_of_steps():
    for turn in range(3):
        width = random.randint(2, 9)
        net = mlp(3, width, 1)
        optimizer = torch.optim.Adam(net.parameters())
        assert_same_everywhere(net)
        for _ in range(2 + 5 * ((hvdrl.rank() + turn) % 2) * (turn < 2)):
            step(net, optimizer)
    assert_same_everywhere(net)


@on_ranks
def test_work_on_one_rank_after_the_loop_waits_for_nobody():
    from mpi4py import MPI

    fit(mlp(3, 1))
    if hvdrl.is_main():
        torch.manual_seed(0)
        random.random()
    assert MPI.COMM_WORLD.allreduce(1) == hvdrl.size()


@on_ranks
def test_folds_of_a_trainer_that_still_holds_its_last_optimizer():
    trainer = types.SimpleNamespace()
    for _ in range(3):
        assert_agreed(np.random.permutation(20).tolist())
        trainer.net = mlp(3, 1)
        trainer.optimizer = torch.optim.SGD(trainer.net.parameters())
        for _ in range(2):
            step(trainer.net, trainer.optimizer)


@on_ranks
def test_generations_of_a_population_that_lasts():
    population = [mlp(3, 1) for _ in range(2)]
    for _ in range(4):
        for net in population:
            assert_distinct(fit(net))
        assert_agreed(random.random())


@on_ranks
def test_a_resumable_loop_ends_with_the_numbers_of_one_process():
    def experiment():
        torch.manual_seed(0)
        net = mlp(3, 1)
        optimizer = torch.optim.SGD(net.parameters())
        during = []
        for _ in hvdrl.resumable(3):
            during.append(step(net, optimizer))
        return torch.rand(1).item(), during

    assert_as_alone(experiment)


@on_ranks
def test_training_says_where_a_population_is_trained():
    population = [mlp(3, 1) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters()) for net in population]
    for _ in range(3):
        with hvdrl.training():
            torch.manual_seed(0)
            for net, optimizer in zip(population, optimizers, strict=True):
                assert_distinct(step(net, optimizer)[0])
        assert_agreed([np.random.rand(), torch.rand(1).item()])


def test_training_and_local_change_nothing_in_one_process():
    net = mlp(1, 1)
    torch.manual_seed(0)
    with hvdrl.training():
        drawn = torch.rand(1)
    assert (hvdrl.local(net) is net, drawn) == (
        True,
        torch.rand(1, generator=torch.Generator().manual_seed(0)),
    )


TURNS = """
    import json, random
    import numpy as np, torch, hvdrl

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    rng = np.random.default_rng(0)

    @hvdrl.distribute
    def train(rate):
        net = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=rate)
        for _ in range(3):
            optimizer.zero_grad()
            (net(torch.randn(4, 3)) - rng.normal() - np.random.rand() - random.random()).square().mean().backward()
            optimizer.step()
        return net.weight.tolist()

    rates, weights = [], []
    for _ in range(3):
        rates.append(rng.uniform(0, 0.1) + torch.rand(1).item() / 10)
        weights.append(train(rates[-1]))
    tasks = list({f"task{number}" for number in range(12)})
    everywhere = hvdrl.gather([rates, weights, tasks])
    if hvdrl.is_main():
        open("result.json", "w").write(json.dumps(everywhere))
"""


@pytest.mark.slow
def test_both_launchers_give_the_same_numbers(launch, folder):

    script, results = write_script(folder, TURNS), []
    for command in (hvdrl_run(2), horovodrun(2)[0], [sys.executable]):
        ended = launch(*command, script, env={"PYTHONHASHSEED": ""})
        assert (ended.code, "Warning" in ended.err, "PYTHONHASHSEED" in ended.err) == (0, False, False), ended
        results.append(json.loads((folder / "result.json").read_text()))
    assert results[0] == results[1] == [results[0][0]] * 2
    rates, alone = results[0][0][0], results[2][0][0]
    assert (rates[0], len(set(rates))) == (alone[0], 3)


@pytest.mark.slow
def test_ranks_that_hash_differently_are_told(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, TURNS), env={"PYTHONHASHSEED": "random"})
    assert (ended.code, "Launch with PYTHONHASHSEED=0" in ended.err) == (0, True), ended
