"""Patches pass through when inactive, and leave nothing behind."""

import functools
import sys
import types

import pytest
import torch

import hvdrl
from tests.support.models import mlp, samples


class Library:
    def method(self, x=1):
        return x

    static = staticmethod(lambda: 1)
    of_class = classmethod(lambda cls: 1)
    value = property(lambda self: 1)
    partial = functools.partialmethod(method, x=1)


def results():
    thing = Library()
    return [thing.method(), thing.static(), thing.of_class(), thing.value, thing.partial()]


def test_every_kind_of_attribute_is_wrapped_and_restored():
    before, patches = dict(vars(Library)), hvdrl.Patches()
    for name in ("method", "static", "of_class", "value", "partial"):
        patches.wrap(Library, name, lambda original, *args: original(*args) + 1)
    kept = Library().method
    assert results() == [2] * 5
    with patches.paused():
        assert results() == [1] * 5
    patches.undo()
    assert dict(vars(Library)) == before
    assert kept() == 1


def test_a_missing_name_is_an_error():
    with pytest.raises(hvdrl.SetupError, match=r"needs Library\.gone"):
        hvdrl.Patches().wrap(Library, "gone", print)


def test_an_unsupported_version_names_the_range():
    class Old(hvdrl.Adapter):
        requires = "myrl>=2.1,<3"

    with pytest.raises(hvdrl.SetupError, match=r"myrl 3\.0 is installed\. Run: pip install 'myrl>=2\.1,<3'"):
        Old().check_version(types.SimpleNamespace(__version__="3.0"))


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
    import d3rlpy  # noqa: F401
    import mlflow  # noqa: F401
    import torch.utils.tensorboard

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
        assert len(changed()) > 20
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
