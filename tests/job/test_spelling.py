"""Two scripts that make the same calls with the same values get the same result."""

import ast
import builtins
import itertools
import os
import textwrap
import warnings
from pathlib import Path

import pytest

import hvdrl
from hvdrl.base import asked

PRELUDE = """
import os, random, numpy as np, torch, hvdrl
random.seed(0), np.random.seed(0), torch.manual_seed(0)

def build():
    net = torch.nn.Linear(4, 1)
    return net, torch.optim.SGD(net.parameters(), 0.1)

def update(net, optimizer, batch):
    optimizer.zero_grad()
    net(batch).square().mean().backward()
    optimizer.step()
"""

# Each sets `result`, and its function says whether the ranks' results are right.
SCRIPTS = {
    "rows after a loop are new": (
        """
        net, optimizer = build()
        seen = []
        for turn in range(3):
            seen.append(torch.randn(2, 4))
            update(net, optimizer, seen[-1])
        later = torch.randn(6, 4)
        result = [later.tolist(), bool(torch.isin(later, torch.cat(seen)).any())]
        """,
        lambda ours, theirs: ours == theirs and not ours[1],
    ),
    "a split after the optimizer, and noise in the loop": (
        """
        width, noise = 4, np.random.RandomState(0)
        net, optimizer = build()
        net(torch.zeros(width))
        order, drawn = np.random.default_rng(1).permutation(9), []
        while len(drawn) < 3:
            update(net, optimizer, torch.randn(width))
            drawn.append(noise.rand() + torch.rand(1, generator=torch.Generator().manual_seed(len(drawn))).item())
        result = [order.tolist(), drawn]
        """,
        lambda ours, theirs: ours[0] == theirs[0] and not {*ours[1]} & {*theirs[1]},
    ),
    "a second phase": (
        """
        net, optimizer = build()
        result = []
        for turn in range(2):
            update(net, optimizer, torch.randn(4))
        for turn in range(3):
            result.append(random.random())
            update(net, optimizer, torch.randn(4))
        result.append(random.random())
        """,
        lambda ours, theirs: (
            [a == b for a, b in zip(ours, theirs, strict=True)] == [True, False, False, True]
        ),
    ),
    "a loader whose length is counted, and which carries a value": (
        """
        loader = torch.utils.data.DataLoader(torch.arange(8.0), 2)
        steps = len(loader)
        net, optimizer = build()
        carried, result = torch.zeros(4), [steps]
        for batch in loader:
            carried = torch.add(carried, batch[0])
            update(net, optimizer, carried)
            result.append(int(batch[0]))
        """,
        lambda ours, theirs: (ours, theirs) == ([4, 0, 2, 4, 6], [4, 4, 6, 0, 2]),
    ),
    "a file under a condition": (
        """
        width = 1
        if width == 1:
            with open(f"log{width}", "a") as log:
                log.write("line")
        hvdrl.barrier()
        result = hvdrl.main_only(lambda: open("log1").read())()
        """,
        lambda ours, theirs: ours == theirs == "line",
    ),
    "lines for a shard": (
        """
        def score(tasks):
            for task in tasks:
                with open("results", "a") as results:
                    print(task, file=results)
        kept = {"tasks": hvdrl.shard(range(4))}
        score(kept["tasks"])
        hvdrl.barrier()
        result = sorted(open("results").read().split())
        """,
        lambda ours, theirs: ours == theirs == list("0123"),
    ),
    "a loop of updates that ends early": (
        """
        net, optimizer = build()
        for iteration in range(6):
            for epoch in range(4):
                update(net, optimizer, torch.randn(4))
                if random.random() < 0.4:
                    break
        result = None
        """,
        lambda ours, theirs: len(ours) == 2 and "leave the loop at" in ours[0],
    ),
}

TELLING = "rank done hidden local_rank is_main self env gamma shard state terminated agent seed"


class Renamed(ast.NodeTransformer):
    """Gives each variable a name that seems to mean something."""

    def __init__(self):
        self.names = {
            name: name for name in (*dir(builtins), "os", "random", "np", "torch", "hvdrl", "result")
        }
        self.new = itertools.chain(TELLING.split(), (f"rank_{number}" for number in itertools.count()))

    def generic_visit(self, node):
        if field := {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}.get(type(node)):
            old = getattr(node, field)
            setattr(node, field, self.names.get(old) or self.names.setdefault(old, next(self.new)))
        return super().generic_visit(node)


def outcome(source, folder, has_file):
    """Each rank's result, or else its warnings."""
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    file = Path(f"script{os.getpid()}.py").absolute()
    if has_file:
        file.write_text(source)
    names, asked.shard = {"__name__": "script"}, False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", hvdrl.HvdrlWarning)
        hvdrl.distribute(lambda: exec(compile(source, str(file), "exec"), names))()
    os.chdir("..")
    said = [str(found.message).partition(" /")[0] for found in caught if found.category is hvdrl.HvdrlWarning]
    return hvdrl.gather(said or names["result"])


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.ranks(via=["mpi"], job=False)
def test_as_written_renamed_and_without_source(name):
    body, is_right = SCRIPTS[name]
    source = PRELUDE + textwrap.dedent(body)
    renamed = ast.unparse(Renamed().visit(ast.parse(source))) + "\n# OMPI_COMM_WORLD_SIZE, hvd.allreduce"
    written = outcome(source, "written", has_file=True)
    assert is_right(*written), written
    assert outcome(renamed, "renamed", has_file=True) == written
    assert outcome(source, "without", has_file=False) == written
