"""Checkpoints that released versions wrote. They stay as they are, and every later version must open them."""

import json
import shutil

import pytest

from hvdrl.resume import encoding
from tests.support.processes import ROOT, hvdrl_run

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("ranks", [1, 2])
def test_format_1(launch, folder, ranks):
    """`train.py` prints what it holds. `held.json` is what it printed on two ranks when it wrote `saved`."""
    shutil.copytree(FIXTURES / "format1", folder, dirs_exist_ok=True)
    ended = launch(*hvdrl_run(ranks), "--checkpoint-dir", "saved", "train.py")
    assert (ended.code, "at step 3, from" in ended.err) == (0, True), ended
    held = json.loads((folder / "held.json").read_text())
    # After a finished loop, all ranks go on with rank 0's numbers.
    assert json.loads(ended.out) == [own | {"next draws": held[0]["next draws"]} for own in held[:ranks]]


def test_a_new_checkpoint_has_format_1s_keys(launch, folder):
    """So a rename in the code cannot change them unseen."""
    shutil.copy(FIXTURES / "format1/train.py", folder)
    ended = launch(*hvdrl_run(2), "--checkpoint-dir", "saved", "train.py", tracking=True)
    assert ended.code == 0, ended
    own = encoding.loads(max(folder.glob("saved/*/rank0.pt")).read_bytes())
    assert {name: sorted(state) for name, state in own["counters"].items()} == {
        "job": ["steps"],
        "turns": ["turns"],
        "axis": ["by_turns", "logged_step"],
        "engine": ["built_at"],
        "untrained": ["merged"],
        "episodes": ["total_episodes", "total_steps"],
        "speed": ["samples_seen"],
        "run": ["next_steps"],
    }
    released = encoding.loads(max(FIXTURES.glob("format1/saved/*/rank0.pt")).read_bytes())
    assert (own.keys(), own["counters"]["job"]) == (released.keys(), released["counters"]["job"])
    assert list(map(type, own["streams"])) == list(map(type, released["streams"]))
