"""`hvdrl.launch`, in a real Jupyter kernel."""

import os
import sys
import textwrap
import threading

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import hvdrl


@pytest.fixture
def cell(folder):
    env = os.environ | {"HVDRL_TRACKING": "0", "CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(folder)}
    kernel, client = start_new_kernel(cwd=str(folder), env=env)

    def run(source, interrupt_at=None):
        """Returns what the cell shows, and its error."""
        shown = []

        def hear(message):
            before = "".join(shown)  # A line may come in several messages.
            shown.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at not in before and interrupt_at in before + shown[-1]:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(textwrap.dedent(source), timeout=120, output_hook=hear)["content"]
        left = psutil.Process(kernel.provisioner.pid).children(recursive=True)
        assert [process.cmdline() for process in left] == []
        return "".join(shown), reply.get("ename"), "\n".join(reply.get("traceback", ()))

    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_function_of_a_cell(cell):
    cell("""
        import time, torch, hvdrl
        class Diverged(Exception): ...
        RATE = 0.5

        @hvdrl.distribute
        def train(steps, fail=False):
            model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.zeros_(model.weight)
            optimizer = torch.optim.SGD(model.parameters(), RATE)
            for step in range(steps):
                optimizer.zero_grad()
                model(torch.tensor([hvdrl.rank() + 1.0])).backward()
                optimizer.step()
                print("stép", step, hvdrl.rank())
                if fail and hvdrl.rank():
                    raise Diverged("the loss is NaN")
                time.sleep(0.1)
            return model
    """)
    shown, error, _ = cell("print('weight', hvdrl.launch(train, [2], np=2).weight.item())")
    assert (error, [line for line in shown.splitlines() if line[:3] in ("sté", "wei")]) == (
        None,
        ["stép 0 0", "stép 1 0", "weight -1.5"],
    ), shown
    _, error, trace = cell("hvdrl.launch(train, [2], {'fail': True}, np=2)")
    assert (error, "on rank 1" in trace, 'raise Diverged("the loss is NaN")' in trace) == (
        "Diverged",
        True,
        True,
    ), trace
    shown, error, _ = cell("hvdrl.launch(train, [10_000], np=2)", interrupt_at="stép 3 0")
    assert (error, "Ctrl-C ended the job on all ranks" in shown) == ("KeyboardInterrupt", True), shown


def test_one_rank_is_a_process_of_its_own(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    assert hvdrl.launch(os.getpid, np=1, tracking=False) != os.getpid()
    with pytest.raises(TypeError, match=r"The result of .* cannot be sent"):
        hvdrl.launch(lambda: threading.Lock(), np=1, tracking=False)


def test_what_cannot_be_sent_is_refused_at_once():
    with pytest.raises(TypeError, match="print, its arguments or a global that it uses cannot be sent"):
        hvdrl.launch(print, [threading.Lock()], np=2)
