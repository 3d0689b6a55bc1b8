"""One voice: rank 0 prints and saves, and the other ranks show only what went wrong."""

import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

import hvdrl

pytestmark = pytest.mark.ranks


@pytest.mark.ranks(job=False)
def test_print_tqdm_and_logging(capsys):
    @hvdrl.distribute
    def talk():
        print("hello")
        bar = tqdm(range(3), desc="progress")
        assert list(bar) == [0, 1, 2]
        if hvdrl.rank():
            logging.getLogger("agent").warning("odd reward")
            print("two\nlines", file=sys.stderr)

    with pytest.warns(hvdrl.HvdrlWarning) if hvdrl.is_main() else torch.enable_grad():
        talk()
    out, err = capsys.readouterr()
    if hvdrl.is_main():
        assert (out, "progress: 100%" in err) == ("hello\n", True)
    else:
        assert (out, err) == ("", "[rank 1] WARNING:agent:odd reward\n[rank 1] two\n[rank 1] lines\n")


def test_rank_0_writes_the_checkpoint_and_all_can_load_it():
    torch.save(hvdrl.rank(), "model.tmp")
    os.replace("model.tmp", "model.pt")
    assert torch.load("model.pt") == hvdrl.rank()
    hvdrl.barrier()
    assert torch.load("model.pt") == 0
    assert os.listdir() == ["model.pt"]


def test_files_that_are_a_ranks_own_are_kept():
    torch.save(hvdrl.rank(), f"replay_{hvdrl.rank()}.pt")
    if hvdrl.rank() == 1:
        torch.save("mine", Path("debug.pt"))
    hvdrl.barrier()
    found = {name: torch.load(name) for name in os.listdir()}
    assert found == {"replay_0.pt": 0, "replay_1.pt": 1, "debug.pt": "mine"}


def test_a_save_on_rank_0_alone_waits_for_nobody():
    if hvdrl.is_main():
        torch.save(7, "best.pt")
    hvdrl.barrier()
    assert torch.load("best.pt") == 7
