"""When a job ends, the process is as it was."""

import functools
import importlib
import sys
import types

import pytest
import torch

import hvdrl
from tests.support.models import mlp, samples

# With the parts that adapters wait for. `check_conformance` covers RLlib and LightZero in their own environments.
LIBRARIES = (
    "d3rlpy lightning optuna pytorch_lightning stable_baselines3 rl_zoo3.exp_manager tianshou torchmetrics "
    "torchrl.trainers torchrl.collectors torchrl.record.loggers.csv mlflow torch.utils.tensorboard wandb"
)


def everything():
    """Each function that any loaded module, or any class in one, holds."""
    found = {("meta_path", id(finder)): finder for finder in sys.meta_path}
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.startswith(("hvdrl", "_pytest")):
            continue
        for key, value in list(vars(module).items()):
            members = vars(value).items() if issubclass(type(value), type) else [("", value)]
            kinds = (types.FunctionType, types.BuiltinFunctionType, property, functools.partialmethod)
            found |= {(name, key, inner): thing for inner, thing in members if issubclass(type(thing), kinds)}
    hooks = sys.modules["torch.optim.optimizer"]
    clip = torch.nn.utils.clip_grad_norm_.__closure__
    return found | {
        "streams": (sys.stdout, sys.stderr),
        "hooks": (len(hooks._global_optimizer_pre_hooks), len(hooks._global_optimizer_post_hooks)),
        "threads": torch.get_num_threads(),
        "clip": [cell.cell_contents for cell in clip],
    }


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.ranks(job=False, via=["mpi"])
def test_no_patch_is_left(fails, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    for name in LIBRARIES.split():
        importlib.import_module(name)

    def train():
        net = mlp(2, 1)
        optimizer = torch.optim.SGD(net.parameters())
        net(samples(0, 2)).sum().backward()
        optimizer.step()
        return net

    def changed():
        now = everything()
        return [key for key in before if now.get(key) != before[key]]

    @hvdrl.distribute
    def job():
        patched = {key[0].partition(".")[0] for key in changed()}
        assert patched >= {
            "d3rlpy",
            "lightning",
            "pytorch_lightning",
            "stable_baselines3",
            "tianshou",
            "torchrl",
        }
        train()
        if fails:
            raise KeyError

    train()  # torch wraps an optimizer class's `step` at its first use.
    before = everything()
    with pytest.raises(KeyError) if fails else torch.enable_grad():
        job()
    # That hook keeps Python from printing the error a second time.
    assert changed() == ([("sys", "excepthook", "")] if fails else [])
    assert len(sys.meta_path) == sum(key[0] == "meta_path" for key in before)
    torch.manual_seed(0)
    assert len({repr(weights) for weights in hvdrl.gather(train().state_dict())}) == 2
