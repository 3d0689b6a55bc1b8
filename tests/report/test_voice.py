"""One voice: rank 0 prints, and the other ranks show only what went wrong."""

import logging
import sys

import pytest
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

    talk()
    out, err = capsys.readouterr()
    if hvdrl.is_main():
        assert (out, "progress: 100%" in err) == ("hello\n", True)
    else:
        assert (out, err) == ("", "[rank 1] WARNING:agent:odd reward\n[rank 1] two\n[rank 1] lines\n")
