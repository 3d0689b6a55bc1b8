"""The class and object forms last until exit, and one process stays plain PyTorch."""

import sys

import pytest

from tests.support.processes import WITHOUT_HVDRL, horovodrun, slow, write_script

AGENT = """
import copy, os, pickle, random, sys, numpy as np, torch

class Agent:
    def __init__(self):
        self.net = torch.nn.Linear(2, 1)
        self.target = copy.deepcopy(self.net)
        self.log_alpha = torch.randn(1, requires_grad=True)
        self.optimizer = torch.optim.Adam([*self.net.parameters(), self.log_alpha], lr=0.1)

    def update(self):
        x = torch.randn(4, 2) + np.random.rand() + random.random()
        self.optimizer.zero_grad()
        (self.net(x) * self.log_alpha - self.target(x)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        self.optimizer.step()

    def values(self):
        return [p.tolist() for p in (*self.net.parameters(), *self.target.parameters(), self.log_alpha)]
"""


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["hvdrl.distribute(Agent)()", slow("hvdrl.distribute(Agent())")])
@pytest.mark.slow
def test_one_model_that_loads_without_hvdrl(launch, folder, form):
    write_script(folder, AGENT, "agent.py")
    source = f"""
    from agent import *
    import hvdrl
    agent = {form}
    assert type(agent) is Agent
    for _ in range(5):
        agent.update()
        first, second = hvdrl.gather(agent.values())
        assert first == second
    torch.save(agent, "saved.pt")
    if hvdrl.is_main():
        open("copied.pkl", "wb").write(pickle.dumps(agent))
        open("values.txt", "w").write(repr(agent.values()))
    clone = copy.deepcopy(agent)
    torch.save(clone, "clone.pt")
    for _ in range(3 * hvdrl.rank()):
        agent.update()
    """
    ended = launch(*horovodrun(2)[0], write_script(folder, source))
    assert (ended.code, ended.left) == (0, []), ended
    assert "3 steps were taken after some rank had finished" in ended.err
    load = """
from agent import *
saved = [torch.load(name, weights_only=False) for name in ("saved.pt", "clone.pt")]
for agent in [*saved, pickle.load(open("copied.pkl", "rb"))]:
    print(agent.values())
    agent.update()
"""
    loaded = launch(sys.executable, "-c", WITHOUT_HVDRL + load)
    assert (loaded.code, loaded.out.splitlines()) == (0, [(folder / "values.txt").read_text()] * 3), loaded


@pytest.mark.thorough
def test_a_drift_found_at_exit_fails_the_job(launch, folder):
    source = """
import hvdrl
agent = hvdrl.distribute(Agent())
agent.update()
agent.optimizer.state[agent.net.bias]["exp_avg"] += hvdrl.rank()
"""
    ended = launch(*horovodrun(2)[0], write_script(folder, AGENT + source))
    assert ended.code != 0
    assert ".state: differs from rank 0 on rank 1" in ended.err, ended


def test_one_process_is_plain_pytorch_and_needs_no_horovod(launch, folder):
    source = """
sys.modules.update(horovod=None, mpi4py=None)
import hvdrl

def train():
    agent = Agent()
    for _ in range(20):
        agent.update()
    return agent.values(), torch.get_num_threads()

for function in (train, hvdrl.distribute(train, lr_scale=3)):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    print(function(), random.random(), np.random.rand(), torch.rand(1).item())
"""
    ended = launch(sys.executable, write_script(folder, AGENT + source), tracking=True)
    plain, decorated = ended.out.splitlines()
    assert (ended.code, decorated) == (0, plain), ended
