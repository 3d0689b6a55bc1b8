"""`hvdrl ui`."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import click
import psutil

from hvdrl.base.credentials import without_credentials
from hvdrl.report import tracking_store

_HOST = "127.0.0.1"
# MLflow would open its view for language models.
_RUNS = "/#/experiments/{}/runs?workflowType=machine_learning"
_SERVER = ["--host", _HOST, "--workers", "1", "--uvicorn-opts", "--no-access-log"]
# MLflow's job runner starts several more processes, and serves nothing that training runs use.
_QUIET = tracking_store.NO_TELEMETRY | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=5000, show_default=True)
@click.option("--browser/--no-browser", default=True, help="Open the page, if there is a screen.")
def ui(port: int, browser: bool) -> None:
    """Serve the MLflow UI for this folder's runs, on loopback."""
    uri = tracking_store.default_uri()
    if uri.startswith(("http:", "https:", "databricks")):
        raise click.ClickException(
            f"MLFLOW_TRACKING_URI sends runs to {without_credentials(uri)}, which has a UI of its own. "
            "Open that, or unset the variable to see this folder's runs."
        )
    if (path := tracking_store.sqlite_file(uri)) and not path.exists():
        raise click.ClickException(
            f"There are no runs: {path} does not exist. Go to the folder where the job ran."
        )
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise click.ClickException(
            f"Port {port} is not free ({os.strerror(error.errno or 0)}). Give another with --port."
        ) from None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # The URI may hold a password, so it stays off the command line.
    server = psutil.Popen(
        [sys.executable, "-m", "mlflow", "server", *_SERVER, "--port", str(port)],
        env=_QUIET | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": uri},
        stdin=subprocess.DEVNULL,
    )
    try:
        address = f"http://{_HOST}:{port}"
        while server.poll() is None and not _answers(address):
            time.sleep(0.2)
        if server.poll() is None:
            address += _RUNS.format(tracking_store.latest_experiment(path) if path else 0)
            click.echo(f"The runs are at {address} until you press Ctrl-C.")
            if browser and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
                click.launch(address)
        sys.exit(server.wait())
    except KeyboardInterrupt:
        with suppress(psutil.NoSuchProcess):
            processes = [*server.children(recursive=True), server]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            psutil.wait_procs(processes, 10)


def _answers(address: str) -> bool:
    try:
        build_opener(ProxyHandler({})).open(f"{address}/health", timeout=1).close()
    except OSError as error:
        return isinstance(error, HTTPError)
    return True
