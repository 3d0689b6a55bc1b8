"""Checkpoints that released versions wrote. They stay as they are, and every later version must open them."""

import json
import shutil

import pytest

from hvdrl.resume import blocks, codes
from hvdrl.resume.decoder import Source
from hvdrl.resume.script import attach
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


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["format1_second", "format2"])
def test_records_logs_and_libraries_buffers(launch, folder, name):
    """`train.py` writes what it holds. `held.json` is what it wrote on two ranks when it wrote `saved`."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    ended = launch(*hvdrl_run(2), "--checkpoint-dir", "saved", "train.py")
    assert (ended.code, ended.err.count("resumed "), "no longer has" in ended.err) == (0, 3, False), ended
    assert json.loads((folder / "found.json").read_text()) == json.loads((folder / "held.json").read_text())


@pytest.mark.thorough
def test_a_new_checkpoint_has_format_2s_keys(launch, folder):
    """So a rename in the code cannot change them unseen."""

    def keys(saved):
        own = codes.loads(max(saved.glob("loop1-*/rank0.state")).read_bytes())
        source = Source("", blocks.Stored(), trusted=False)
        counters = {name: sorted(attach(state, source, None)) for name, state in own["counters"].items()}
        return sorted(own), sorted(own["script"]), counters

    shutil.copy(FIXTURES / "format1/train.py", folder)
    ended = launch(*hvdrl_run(2), "--checkpoint-dir", "saved", "train.py", tracking=True)
    assert ended.code == 0, ended
    *parts, counters = keys(folder / "saved")
    *released_parts, released = keys(FIXTURES / "format2/saved")
    tracked = {"run": ["next_steps"], "shifts": ["shifts"], "axis": ["by_turns", "logged_step"]}
    assert (parts, counters) == (released_parts, released | tracked)
