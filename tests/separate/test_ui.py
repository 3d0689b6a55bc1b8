"""`hvdrl ui`, in headless Chromium. `make test-ui` runs this."""

import os
import shutil
import signal
import time

import psutil

from tests.support import tracking
from tests.support.processes import HVDRL, ROOT, Launch, free_port, hvdrl_run

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
)


def test_the_page_shows_a_run(launch, folder):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Run: sudo apt-get install -y chromium"
    example = [ROOT / "examples/d3rlpy_pendulum.py", "--algo", "sac", "--steps", "20"]
    assert launch(*hvdrl_run(2), *example, tracking=True).code == 0
    (run,), port = tracking.runs(folder), free_port()
    server = Launch([*HVDRL, "ui", "--port", port, "--no-browser"], folder)

    def page(path):
        flags = [*FLAGS.split(), "--disable-component-update", *["--no-sandbox"] * (os.geteuid() == 0)]
        flags += [
            f"--user-data-dir={folder}/profile",
            "--window-size=1600,3000",
            "--virtual-time-budget=20000",
        ]
        return launch(
            chromium, *flags, "--dump-dom", f"http://127.0.0.1:{port}/#/experiments/0/runs{path}"
        ).out

    try:
        deadline = time.monotonic() + 90
        while "The runs are at" not in server.output():
            assert time.monotonic() < deadline
            time.sleep(0.2)
        own = [found for process in server.alive() for found in process.net_connections()]
        assert {found.laddr for found in own if found.status == psutil.CONN_LISTEN} == {("127.0.0.1", port)}
        assert run.info.run_name in page("")
        overview = page(f"/{run.info.run_id}")
        assert [text for text in ("Finished", "critic_loss", "hvdrl.command") if text not in overview] == []
        assert "system/rank1/memory_mb" in page(f"/{run.info.run_id}/system-metrics")
    finally:
        server.process.send_signal(signal.SIGTERM)
        ended = server.wait(30)
    assert (ended.code, ended.left) == (0, []), ended
