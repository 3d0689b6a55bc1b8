"""Grids, seeds, seats, and the words that each kind of parser gets."""

import math
import random
import subprocess
import sys

import pytest

from hvdrl.experiment import probe
from hvdrl.experiment.grid import Grid, folder_name
from hvdrl.experiment.seats import seats
from hvdrl.experiment.spelling import Spelling
from hvdrl.launcher.script import Script
from tests.support.processes import write_script


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        ("lr=1e-4,3e-4", ["1e-4", "3e-4"]),
        (" --lr = 1e-4 ; 3e-4, \r\n", ["1e-4", "3e-4"]),
        ("lr=[64,64],[8, 8],'a,b',\"\",it's", ["[64,64]", "[8, 8]", "a,b", "", "it's"]),
        (
            "lr=[[1,2],[3,4]],{a: [1, ']'], b: (2,)},(0,1]",
            ["[[1,2],[3,4]]", "{a: [1, ']'], b: (2,)}", "(0,1]"],
        ),
        ("lr=a=1,a=2", ["a=1", "a=2"]),
        ("lr=1, 000,64,128,0,0.5", ["1", "000", "64", "128", "0", "0.5"]),
    ],
)
def test_values_as_users_type_them(entry, values):
    assert Grid.parse([entry], None).axes == {"lr": values}


@pytest.mark.parametrize(
    ("text", "seeds"),
    [("3", "0 1 2"), ("7,", "7"), ("1, 2;7", "1 2 7"), ("10 - 12", "10 11 12"), ("1..2 2", "1 2")],
)
def test_seeds(text, seeds):
    assert Grid.parse([], text).axes == {"seed": seeds.split()}


@pytest.mark.parametrize(
    ("entries", "seeds", "cause"),
    [
        ([], None, "nothing to sweep"),
        (["lr"], None, "not a name and its values"),
        (["=1"], None, "not a name and its values"),
        (["lr=,"], None, "has no values"),
        (["lr=1,1"], None, "lr=1 twice"),
        (["a-b=1", "a_b=2"], None, "a_b twice"),
        (["seed=1"], "2", "both give the seeds"),
        *(([], text, "gives no seeds") for text in ("0", "-1", "five", "3-1", "", "1.5")),
        *(
            ([entry], None, "one number or two")
            for entry in ("n=1,000", "n=5,10,000", "lr=0,001", "a=x,n=1,000")
        ),
        ([], "1,000", "one number or two"),
        (["a=0,5;0,9"], None, "both commas and semicolons"),
        (["a=[1,2"], None, "not closed"),
        (["a=1,2 b=3,4"], None, "b= inside a value"),
        (["password=hunter2,hunter2"], None, r"password=\*\*\*\w{8} twice"),
        (["a=1,2"], "99999", "199,998 trials"),
    ],
)
def test_a_bad_grid_names_its_cause(entries, seeds, cause):
    with pytest.raises(ValueError, match=cause):
        Grid.parse(entries, seeds)


def test_random_grids_are_read_back_from_one_flag():
    draw = random.Random(0)

    def value(depth):
        if not depth or draw.random() < 0.4:
            return draw.choice(["1e-4", "0.5", "64", "relu", "-3"])
        opening, closing = draw.choice(["[]", "()", "{}"])
        return opening + ",".join(value(depth - 1) for _ in range(draw.randint(0, 3))) + closing

    for _ in range(200):
        axes = {name: list(dict.fromkeys(value(3) for _ in range(4))) for name in "abc"[: draw.randint(1, 3)]}
        assert (
            Grid.parse([",".join(f"{name}={','.join(each)}" for name, each in axes.items())], None).axes
            == axes
        )


def test_every_point_comes_once_and_has_its_own_folder():
    draw = random.Random(0)
    for _ in range(200):
        words = ["a", "A", "a/b", "a_b", "../x", "ü", "1,b=2", "x" * 300, "x" * 301, "'"]
        axes = {name: draw.sample(words, draw.randint(1, 3)) for name in "abc"[: draw.randint(1, 3)]}
        points = Grid(axes | {"seed": ["0", "1"]}).points()
        names = {folder_name(point).lower() for point in points}
        assert len(names) == len(points) == 2 * math.prod(map(len, axes.values()))
        assert all(len(name) < 200 and not {"/", "'"} & {*name} for name in names)
        assert all(points[0][name] != points[1][name] for name, values in axes.items() if len(values) > 1)
        assert folder_name(points[0]) == folder_name(dict(reversed(points[0].items())))


def test_trials_are_packed_onto_gpus_and_hosts():
    assert [seat.gpus for seat in seats({}, 5, 2, 2, None)] == [[0, 1], [2, 3], [0, 1], [2, 3]]
    assert [seat[:2] for seat in seats({"a": 2, "b": 1}, 0, 1, 1, 2)] == [("a", [0]), ("b", [0])]
    with pytest.raises(ValueError, match="none has the 4 GPUs"):
        seats({}, 2, 4, 1, None)


PARSERS = {
    "argparse": """
        import argparse
        first = argparse.ArgumentParser(add_help=False)
        first.add_argument("--name")
        early, rest = first.parse_known_args()
        parser = argparse.ArgumentParser(parents=[first])
        parser.add_argument("-s", "--seed", type=int)
        train = parser.add_subparsers().add_parser("train")
        train.add_argument("--learning-rate", type=float)
        train.add_argument("--sizes", type=int, nargs="+")
        train.add_argument("--no-cuda", dest="cuda", action="store_false")
        a = parser.parse_args()
        print([a.name, a.learning_rate, a.sizes, a.cuda, a.seed])
    """,
    "click": """
        import click
        @click.group()
        @click.option("--seed", type=int)
        def main(seed): ...
        @main.command()
        @click.option("--name")
        @click.option("--learning-rate", type=float)
        @click.option("--sizes", type=int, nargs=2)
        @click.option("--cuda/--cpu", default=True)
        @click.pass_context
        def train(context, name, learning_rate, sizes, cuda):
            print([name, learning_rate, list(sizes), cuda, context.parent.params["seed"]])
        main()
    """,
    "tyro": """
        from dataclasses import dataclass
        from tyro import cli
        @dataclass
        class Run:
            seed: int = 0
        def main(mode: str, /, run: Run, name: str, sizes: list[int], learning_rate: float = 0, cuda: bool = True):
            print([name, learning_rate, sizes, cuda, run.seed])
        cli(main)
    """,
    "hydra": """
        import hydra
        @hydra.main(".", "config", version_base=None)
        def main(a):
            print([a.name, a.learning_rate, list(a.sizes), a.cuda.on, a.seed])
        main()
    """,
}
TEXT = "-it's $(a) ü=\\"


def spelled(folder, source, arguments, entries, seeds="3,"):
    script, grid = (
        Script(write_script(folder, source), False, arguments, {}, str(folder)),
        Grid.parse(entries, seeds),
    )
    with probe.started(script, grid.points()[0]) as parser:
        return Spelling.of(grid, parser(), None).arguments(arguments, grid.points()[0])


@pytest.mark.parametrize("kind", PARSERS)
def test_values_reach_each_parser(folder, kind):
    settings = "{defaults: [{cuda: '???'}, _self_], name: x, learning_rate: 0, sizes: [], seed: 0}"
    write_script(folder, settings, "config.yaml")
    write_script(folder, "{'on': false}", "cuda/off.yaml")
    before, entries = (
        sorted(folder.rglob("*")),
        [f"name={TEXT}", "learning_rate=-1e-4", "sizes=[8,16]", "cuda=off"],
    )
    words = spelled(folder, PARSERS[kind], ["seed=9" if kind == "hydra" else "train"], entries)
    assert sorted(folder.rglob("*")) == sorted([*before, folder / "train.py"])
    ended = subprocess.run(
        [sys.executable, "train.py", *words], cwd=folder, capture_output=True, text=True, timeout=60
    )
    assert ended.stdout == f"{[TEXT, -1e-4, [8, 16], False, 3]}\n", (words, ended.stderr)


CHOICES = "import argparse; p = argparse.ArgumentParser(); p.add_argument('--algo', choices=['cql']); p.parse_args()"


@pytest.mark.parametrize(
    ("source", "entry", "cause"),
    [
        (CHOICES, "algos=cql", "no setting 'algos'. Did you mean algo"),
        (CHOICES, "algo=cql,sac", "does not take 'sac'. It takes: cql"),
        (PARSERS["click"], "cuda=maybe", "takes true or false"),
        ("print('trained')", "lr=1,2", "reads no arguments"),
    ],
)
def test_what_the_script_would_reject_or_ignore_is_refused(folder, source, entry, cause):
    with pytest.raises(ValueError, match=cause):
        spelled(folder, source, ["train"], [entry])


def test_a_script_that_reads_its_arguments_by_hand_gets_plain_flags(folder):
    assert spelled(folder, "import sys; print(sys.argv[2])", [], ["lr=1"]) == ["--lr", "1"]
