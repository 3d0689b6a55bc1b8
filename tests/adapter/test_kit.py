"""An adapter that a third party could write: the manual's, and the check that it has to pass."""

import json

import pytest

from hvdrl.adapter import check_conformance
from tests.support import tracking
from tests.support.processes import hvdrl_run, write_script
from tests.test_docs import code

pytestmark = pytest.mark.thorough

SCRIPT = """
import pickle, random, torch, myrl

def train():
    random.seed(0)
    torch.manual_seed(0)
    episodes = [torch.randn(5, 2) for _ in range(6)]
    agent = myrl.Agent()
    agent.fit(episodes, 4)
    agent.save("agent.pkl")

def load():
    assert pickle.load(open("agent.pkl", "rb")).step == 4
"""
FAULTY = """
import pathlib, hvdrl, myrl

class Extra:
    pass

class MyRLAdapter(hvdrl.Adapter):
    def install(self, patches):
        def fit(original, agent, episodes, steps):
            agent.extra = Extra()
            hvdrl.local(pathlib.Path("agent.pkl"))
            hvdrl.local(agent.net)  # Or else hvdrl would mend the drift.
            with hvdrl.same_random():
                original(agent, episodes, steps)

        def update(original, agent, batch):
            agent.net.bias.data += 1 + hvdrl.rank()
            return original(agent, batch)

        patches.wrap(myrl.Agent, "fit", fit)
        patches.wrap(myrl.Agent, "update", update)
        save = myrl.Agent.save
        myrl.Agent.save = lambda agent, path: save(agent, path)
"""
OF_THE_FIRST_RELEASE = """
import hvdrl

class MyRLAdapter(hvdrl.Adapter):
    requires = "myrl>=2.1,<3"

    def modules(self, agent):
        return [agent.get_target()]

    def install(self, patches):
        import myrl

        self.session = "a name that was free"

        def fit(original, agent, *args):
            hvdrl.broadcast(agent)
            return original(agent, *args)

        patches.wrap(myrl.Agent, "fit", fit)
"""


@pytest.mark.slow
def test_the_manuals_adapter_conforms(install, folder):
    adapter = code("docs/adapters.md")
    assert len(adapter.splitlines()) < 60
    install(adapter)
    check_conformance("myrl", folder / write_script(folder, SCRIPT), ranks=3)


@pytest.mark.slow
def test_the_check_names_each_broken_promise(install, folder):
    install(FAULTY)
    with pytest.raises(AssertionError) as raised:
        check_conformance("myrl", folder / write_script(folder, SCRIPT))
    *lines, warning, steps = (line.strip() for line in str(raised.value).splitlines()[1:])
    assert warning.startswith("no warning: No optimizer stepped")
    assert steps.startswith("the steps of one process: the adapter passes no batch")
    assert lines == [
        "one model: rank 1 differs from rank 0 after step 1",
        "different data: ranks had the same batch in 4 of 4 steps",
        "one voice: several ranks wrote agent.pkl",
        "one process unchanged: the job differs from the plain script after step 1. Is train() seeded throughout?",
        "every patch undone: myrl.Agent.save stayed patched",
        "loads without hvdrl: ModuleNotFoundError: import of hvdrl halted; None in sys.modules",
    ]


def test_the_manuals_adapter_shards_splits_logs_and_resumes(install, launch, folder):
    install(code("docs/adapters.md"))
    source = """
    import json, os, random, torch, hvdrl, myrl

    class Watched(myrl.Agent):
        def update(self, batch):
            seen.append(batch[:, 0].tolist())
            if self.step == int(os.environ["FAIL_AT"]):
                raise RuntimeError("interrupted")
            return super().update(batch)

    random.seed(0)
    torch.manual_seed(0)
    agent, seen = Watched(batch_size=6), []
    agent.fit([torch.full((5, 2), float(number)) for number in range(4)], 8)
    print(json.dumps([hvdrl.gather(seen), agent.net.weight.tolist()]))
    """
    run = [*hvdrl_run(2), "--batch", "split", "--checkpoint-every", "2", "--checkpoint-dir"]
    script = write_script(folder, source)
    batches, weights = json.loads(launch(*run, "whole", script, env={"FAIL_AT": "-1"}).out)
    assert [{number for batch in own for number in batch} for own in batches] == [{0, 2}, {1, 3}]
    assert {len(batch) for own in batches for batch in own} == {3}
    assert launch(*run, "saved", script, env={"FAIL_AT": "5"}, tracking=True).code == 1
    resumed = launch(*run, "saved", script, env={"FAIL_AT": "-1"}, tracking=True)
    assert json.loads(resumed.out) == [batches, weights], resumed
    assert "at step 4" in resumed.err
    (record,) = tracking.runs(folder)
    assert (record.data.params["myrl.batch_size"], record.data.metrics["hvdrl/samples_seen"]) == ("6", 48)
    assert {step for step, _ in tracking.curve(folder, record, "loss")} == set(range(1, 9))


def test_an_adapter_of_the_first_release(install, launch, folder):
    install(OF_THE_FIRST_RELEASE)
    source = """
    import torch, hvdrl, myrl
    agent, target = myrl.Agent(), torch.nn.Linear(1, 1)
    agent.get_target = (lambda hidden: lambda: hidden)(target)
    target.bias.data.fill_(5 + hvdrl.rank())
    agent.fit([torch.randn(5, 2)], 0)
    print(hvdrl.gather(target.bias.item()))
    """
    assert launch(*hvdrl_run(2), write_script(folder, source)).out == "[5.0, 5.0]\n"
