"""The built-in adapters pass the check that any other's author would use. `tests/separate` has the last two."""

from pathlib import Path

import pytest

from hvdrl.adapter import check_conformance
from tests.support.processes import slow

SCRIPTS = Path(__file__).with_name("conformance")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "library", ["d3rlpy", *map(slow, ["lightning", "optuna", "stable_baselines3", "tianshou", "torchrl"])]
)
def test_the_adapter_conforms(library):
    check_conformance(library, SCRIPTS / f"with_{library}.py")
