"""The examples run on two ranks. `docs/own-code.md` has their long runs."""

import re

import pytest

from tests.support.processes import ROOT, hvdrl_run

pytestmark = pytest.mark.slow

SHORT = {
    "sb3_gymnasium.py": ("--steps 512 --episodes 1", "1 x Adam"),
    "tianshou_cartpole.py": ("--epochs 1 --steps 512", "1 x Adam"),
    "torchrl_pendulum.py": ("--frames 400", "1 x Adam"),
    "d3rlpy_pendulum.py": ("--steps 20", "4 x Adam"),
    "td3_single_file.py": ("--steps 260 --warm-up 200", "2 x Adam"),
    "slac.py": ("--episodes 1 --pretraining-steps 5 --evaluation-episodes 1", "4 x Adam"),
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_a_short_run(launch, name):
    arguments, optimizers = SHORT[name]
    ended = launch(*hvdrl_run(2), "--check-every", "25", ROOT / "examples" / name, *arguments.split())
    assert (ended.code, ended.left, "HvdrlWarning" in ended.err) == (0, [], False), ended
    assert optimizers in ended.err
    (score,) = re.findall(r"^mean return: (\S+)$", ended.out, re.MULTILINE)
    assert -2000 < float(score) <= 500
