"""The examples run on two ranks, repeat their results exactly, and save what loads without hvdrl."""

import re
import sys

import pytest

from tests.support.processes import ROOT, WITHOUT_HVDRL, hvdrl_run

pytestmark = pytest.mark.slow

LOADERS = {
    ".pt": "import torch; assert torch.load(sys.argv[1])",
    ".zip": "from stable_baselines3 import PPO; assert PPO.load(sys.argv[1]).num_timesteps == 512",
}
ELSEWHERE = {"rllib_gymnasium.py", "lightzero_cartpole.py", "apex_ddpg.py"}
SHORT = {
    "lightning_play.py": ("--epochs 1 --recordings 8", "1 x Adam"),
    "sb3_gymnasium.py": ("--steps 512 --episodes 1", "1 x Adam"),
    "tianshou_cartpole.py": ("--epochs 1 --steps 512", "1 x Adam"),
    "torchrl_pendulum.py": ("--frames 400", "1 x Adam"),
    "d3rlpy_pendulum.py": ("--steps 20", "4 x Adam"),
    "td3_single_file.py": ("--steps 260 --warm-up 200", "2 x Adam"),
    "slac.py": ("--episodes 1 --pretraining-steps 5 --evaluation-episodes 1", "4 x Adam"),
}


@pytest.mark.parametrize("name", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - ELSEWHERE))
def test_a_short_run(launch, folder, name):
    arguments, optimizers = SHORT[name]
    ended = launch(*hvdrl_run(2), "--check-every", "25", ROOT / "examples" / name, *arguments.split())
    assert (ended.code, ended.left, "HvdrlWarning" in ended.err) == (0, [], False), ended
    assert optimizers in ended.out + ended.err
    (score,) = re.findall(r"^mean return: (\S+)$", ended.out, re.MULTILINE)
    again = launch(*hvdrl_run(2), "--check-every", "25", ROOT / "examples" / name, *arguments.split())
    assert [float(score)] == [
        float(found) for found in re.findall(r"^mean return: (\S+)$", again.out, re.MULTILINE)
    ]
    for path in (path for path in folder.iterdir() if path.suffix in LOADERS):
        loaded = launch(sys.executable, "-c", WITHOUT_HVDRL + LOADERS[path.suffix], path)
        assert loaded.code == 0, loaded
