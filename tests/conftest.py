import os
import tempfile

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["XDG_STATE_HOME"] = os.path.join(
    tempfile.gettempdir(), "hvdrl-test-state"
)  # For the checkpoints' key.
pytest.register_assert_rewrite("tests.support")

from tests.support.processes import Launch  # noqa: E402

pytest_plugins = ["tests.support.ranks"]


@pytest.fixture
def folder(tmp_path):
    """A working directory, with the characters that trip up shells."""
    path = tmp_path / "my rün"
    path.mkdir()
    return path


@pytest.fixture
def launch(folder):
    """Runs a command to its end. MLflow is off unless the test turns it on, since it takes seconds to load."""

    def run(*command, tracking=False, env=None, timeout=120, settle=2.0):
        env = {"HVDRL_TRACKING": str(tracking), **(env or {})}
        return Launch(command, folder, env).wait(timeout, settle)

    return run
