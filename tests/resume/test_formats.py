"""Checkpoints that released versions wrote. They stay as they are, and every later version must open them."""

import json
import shutil

import pytest

from tests.support.processes import ROOT, hvdrl_run

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("ranks", [1, 2])
def test_format_1(launch, folder, ranks):
    """`train.py` prints what it holds. `held.json` is what it printed on two ranks when it wrote `saved`."""
    shutil.copytree(FIXTURES / "format1", folder, dirs_exist_ok=True)
    ended = launch(*hvdrl_run(ranks), "--checkpoint-dir", "saved", "train.py")
    assert (ended.code, "at step 3, from" in ended.err) == (0, True), ended
    assert json.loads(ended.out) == json.loads((folder / "held.json").read_text())[:ranks]
