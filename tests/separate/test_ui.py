"""`hvdrl ui`, in headless Chromium. `make test-ui` runs this."""

import os
import re
import shutil
import signal
import time
from contextlib import contextmanager

import psutil

from tests.support import tracking
from tests.support.processes import HVDRL, ROOT, Launch, free_port, hvdrl_run

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
)
EXAMPLE = ROOT / "examples/d3rlpy_pendulum.py"


@contextmanager
def browsing(launch, folder):
    """Gives a function that returns a page's text, once its scripts have run."""
    chromium, port = shutil.which("chromium") or shutil.which("chromium-browser"), free_port()
    assert chromium, "Run: sudo apt-get install -y chromium"
    server = Launch([*HVDRL, "ui", "--port", port, "--no-browser"], folder)

    def page(address):
        flags = [*FLAGS.split(), "--disable-component-update", *["--no-sandbox"] * (os.geteuid() == 0)]
        flags += [
            f"--user-data-dir={folder}/profile",
            "--window-size=1600,3000",
            "--virtual-time-budget=20000",
        ]
        return launch(chromium, *flags, "--dump-dom", address).out

    try:
        deadline = time.monotonic() + 90
        while not (shown := re.search(r"The runs are at (\S+)", server.output())):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        own = [found for process in server.alive() for found in process.net_connections()]
        assert {found.laddr for found in own if found.status == psutil.CONN_LISTEN} == {("127.0.0.1", port)}
        yield lambda path="": page(shown[1].replace("/runs?", f"/runs{path}?"))
    finally:
        server.process.send_signal(signal.SIGTERM)
        ended = server.wait(30)
    assert (ended.code, ended.left) == (0, []), ended


def test_the_page_shows_a_run(launch, folder):
    assert launch(*hvdrl_run(2), EXAMPLE, "--algo", "sac", "--steps", "20", tracking=True).code == 0
    (run,) = tracking.runs(folder)
    with browsing(launch, folder) as page:
        assert run.info.run_name in page()
        overview = page(f"/{run.info.run_id}")
        assert [text for text in ("Finished", "critic_loss", "hvdrl.command") if text not in overview] == []
        assert "system/rank1/memory_mb" in page(f"/{run.info.run_id}/system-metrics")


def test_the_page_shows_a_sweep_its_trials_and_its_plot(launch, folder):
    ended = launch(
        *HVDRL, "sweep", "--seeds", "1", "--grid", "algo=iql,bc", EXAMPLE, "--steps", "20", tracking=True
    )
    assert ended.code == 0, ended
    parent, _ = tracking.family(folder)
    with browsing(launch, folder) as page:
        assert parent.info.run_name in page()
        overview = page(f"/{parent.info.run_id}")
        assert [name for name in ("algo=iql seed=0", "algo=bc seed=0") if name not in overview] == []
        plot = page(f"/{parent.info.run_id}/artifacts/report/return.png")
        assert re.search(r'<img[^>]* src="(blob:|data:image/png)', plot)
