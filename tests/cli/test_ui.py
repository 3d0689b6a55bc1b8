"""What `hvdrl ui` refuses. `tests/separate/test_ui.py` looks at the page."""

import socket

from tests.support.processes import HVDRL


def test_without_runs_with_a_server_or_on_a_taken_port(launch, folder):
    assert "There are no runs" in launch(*HVDRL, "ui").err
    remote = launch(*HVDRL, "ui", env={"MLFLOW_TRACKING_URI": "http://me:hunter22@127.0.0.1:1"})
    assert (remote.code, "sends runs to http://***@127.0.0.1:1" in remote.err) == (1, True), remote
    (folder / "mlflow.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Give another with --port" in launch(*HVDRL, "ui", "--port", taken.getsockname()[1]).err
