"""The manual's code runs, and its tables and links are complete."""

import re

import pytest

import hvdrl
from hvdrl.options import FIELDS
from tests.resume.support import saved_steps
from tests.support import tracking
from tests.support.processes import ROOT, horovodrun, write_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LIBRARY = """
import torch, hvdrl
__version__ = "2.4"

class Agent:
    def __init__(self):
        self.weight = torch.zeros(1, requires_grad=True)
        target = torch.nn.Linear(1, 1)
        self.get_target = lambda: target
        self.optimizer, self.steps = torch.optim.SGD([self.weight], lr=1), 0
        torch.nn.init.constant_(target.bias, hvdrl.rank())

    def kl_exceeded(self):
        return hvdrl.rank() == 1 and self.steps == 2

    def learn(self, steps):
        while self.steps < steps and not self.kl_exceeded():
            self.optimizer.zero_grad()
            (self.weight * (1 + hvdrl.rank())).sum().backward()
            self.optimizer.step()
            self.steps += 1
        self.save()

    def save(self):
        open("saves.txt", "a").write("saved")
"""


def code(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.thorough
def test_the_adapter_example(launch, folder):
    adapter = code("docs/adapters.md")
    assert len(adapter.splitlines()) < 40
    write_script(folder, adapter, "myrl_hvdrl.py")
    write_script(folder, LIBRARY, "myrl.py")
    write_script(folder, "Name: myrl-hvdrl", "myrl_hvdrl-1.dist-info/METADATA")
    write_script(
        folder, "[hvdrl.adapters]\nmyrl = myrl_hvdrl:MyRLAdapter", "myrl_hvdrl-1.dist-info/entry_points.txt"
    )
    source = """
    import hvdrl, myrl
    agent = hvdrl.distribute(myrl.Agent)()
    agent.learn(10)
    assert (agent.steps, agent.weight.item(), agent.get_target().bias.item()) == (2, -3, 0)
    """
    ended = launch(*horovodrun(2)[0], write_script(folder, source))
    assert (ended.code, (folder / "saves.txt").read_text()) == (0, "saved"), ended


@pytest.mark.thorough
def test_the_readmes_script(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, code("README.md")))
    assert (ended.code, "3 x Adam" in ended.err, (folder / "sac.d3").exists()) == (0, True, True), ended


@pytest.mark.thorough
def test_the_quick_start_learns(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, code("docs/quick-start.md")), tracking=True)
    assert (ended.code, (folder / "policy.pt").exists()) == (0, True), ended
    returns = [value for _, value in tracking.curve(folder, *tracking.runs(folder), "return")]
    assert sum(returns[-10:]) > 1.5 * sum(returns[:10])


@pytest.mark.slow
def test_the_resumable_loop(launch, folder):
    ended = launch(*horovodrun(2)[0], write_script(folder, code("docs/checkpoints.md")))
    assert (ended.code, saved_steps(folder / "saved")) == (0, [100, 200, 300]), ended


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_complete():
    options, api = ((ROOT / "docs" / name).read_text() for name in ("options.md", "api.md"))
    assert [name for name in FIELDS if f"| `{name}` |" not in options] == []
    assert [name for name in hvdrl.__all__ if f"`{name}" not in api] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
