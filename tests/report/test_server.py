"""A tracking server that is down, and then answers."""

import socket

import pytest

from tests.support import tracking
from tests.support.processes import Launch, free_port, hvdrl_run, write_script

SCRIPT = """
import pathlib, time, torch, hvdrl
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
for step in range(2000):
    optimizer.step()
    hvdrl.log({"count": step}, step)
pathlib.Path("trained").touch()
while not pathlib.Path("served").exists():
    time.sleep(0.1)
"""


@pytest.mark.slow
def test_a_server_that_never_answers_holds_up_nothing_and_gets_everything_later(folder):
    port = free_port()
    env = {
        "MLFLOW_TRACKING_URI": f"http://me:hunter22@127.0.0.1:{port}",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "600",
    }
    with socket.create_server(("127.0.0.1", port)) as mute:
        job = Launch([*hvdrl_run(2), write_script(folder, SCRIPT)], folder, env)
        mute.settimeout(90)
        with mute.accept()[0]:
            job.wait_for(folder / "trained")
    with tracking.server(folder, port):
        (folder / "served").touch()
        ended = job.wait()
    assert (ended.code, "hunter22" in ended.err, "***@127.0.0.1" in ended.err) == (0, False, True), ended
    (run,) = tracking.runs(folder)
    assert (run.info.status, tracking.curve(folder, run, "count")) == (
        "FINISHED",
        [(n, n) for n in range(2000)],
    )
