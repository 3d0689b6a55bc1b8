"""Scripts that end, fail or set up in ways that are common, and what hvdrl says to them."""

import logging
import warnings

import pytest

import hvdrl
from hvdrl.base.messages import log, warn
from tests.support.processes import horovodrun, hvdrl_run, slow, write_script

LEAVES = """
import os, threading, time, warnings, torch, hvdrl
warnings.filterwarnings("ignore")

@hvdrl.distribute
def main():
    threading.Thread(target=time.sleep, args=(600,)).start()
    w = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    for _ in range(3 + hvdrl.rank()):
        (w * (1 + hvdrl.rank())).sum().backward()
        optimizer.step()
    os._exit(0)

main()
"""
HYDRA = """
import socket, hydra, hvdrl

@hydra.main(version_base=None)
def main(config):
    first = socket.create_server(("127.0.0.1", 0))
    port = hvdrl.gather(first.getsockname()[1])[0]
    if hvdrl.rank():
        socket.create_server(("127.0.0.1", port))
    hvdrl.barrier()

main()
"""


@pytest.mark.parametrize("how", ["hvdrl run", slow("gloo"), slow("horovodrun")])
def test_os_exit_0_ends_the_job_with_its_last_check(launch, folder, how):
    command = horovodrun(2)[0] if how == "horovodrun" else hvdrl_run(2, "gloo" if how == "gloo" else "mpi")
    ended = launch(*command, write_script(folder, LEAVES))
    assert (ended.code, ended.left, "equal trained parameters" in ended.err) == (0, [], True), ended
    assert "train.py:12: HvdrlWarning: Rank 1 trained on" in ended.err, ended


@pytest.mark.thorough
def test_a_port_in_use_under_hydra(launch, folder):
    ended = launch(*hvdrl_run(2), write_script(folder, HYDRA))
    assert "hvdrl: rank 1 failed: OSError: [Errno 98] Address already in use" in ended.err.splitlines()[-1], (
        ended
    )
    assert "`port + hvdrl.local_rank()`" in ended.err


@pytest.mark.thorough
def test_a_warning_at_the_end_points_at_the_script(launch, folder):
    script = write_script(folder, "import torch\ntorch.ones(1, requires_grad=True).backward()")
    ended = launch(*hvdrl_run(2), script)
    assert "train.py:0: HvdrlWarning: No optimizer stepped" in ended.err, ended


@pytest.mark.parametrize(
    ("hidden", "said"),
    [
        ({}, 1),
        ({"category": UserWarning}, 1),
        ({"category": hvdrl.HvdrlWarning}, 0),
        ({"message": "A find"}, 0),
    ],
)
def test_only_a_filter_that_means_hvdrl_hides_its_warnings(hidden, said):
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        warnings.filterwarnings("ignore", **hidden)
        before = list(warnings.filters)
        warn("A finding.")
        assert (len(caught), warnings.filters) == (said, before)


def test_a_root_logger_at_debug_gets_no_decisions(caplog):
    with caplog.at_level(logging.DEBUG):
        log.debug("a decision")
        logging.getLogger("script").debug("its own")
    assert caplog.messages == ["its own"]
