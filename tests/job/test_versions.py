"""A library outside its adapter's tested range, an adapter that is turned off, and an untested torch."""

import sys
import types
from importlib import metadata

import pytest
import torch

import hvdrl
from hvdrl.base import versions
from hvdrl.job import registry
from tests.support.models import of_rank, warns_on_main, weight

on_ranks = pytest.mark.ranks(via=["mpi"], job=False)
SOURCE = """
import torch

class Network(torch.nn.Linear):
    pass

def first(): return "plain"
def second(): return "plain"
def third(): return "plain"
def train(step): return step()
"""


class Adapter(hvdrl.Adapter):
    requires = "toy>=2,<3"

    def install(self, patches):
        toy = sys.modules["toy"]
        patches.wrap(toy, "first", lambda original: "patched")
        patches.wrap(toy, "second", lambda original: "patched")
        patches.wrap(toy, "third", lambda original: toy.newer)
        patches.when_imported("toy_extras", lambda extras: patches.wrap(extras, "gone", print))


@pytest.fixture
def toy(monkeypatch):
    library = types.ModuleType("toy")
    exec(SOURCE, vars(library))
    library.__version__ = "3.1"
    entry = metadata.EntryPoint("toy", f"{__name__}:Adapter", registry.GROUP)
    monkeypatch.setitem(sys.modules, "toy", library)
    monkeypatch.setattr(registry, "metadata", types.SimpleNamespace(entry_points=lambda group: [entry]))
    monkeypatch.setattr(registry, "_warned", set())
    monkeypatch.setenv("HVDRL_TRACKING", "0")
    return library


def step():
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    (w * of_rank(1, 3)).sum().backward()
    optimizer.step()
    return w.item()


@on_ranks
def test_an_untested_version_that_has_the_names_warns_once_and_goes_on(toy):
    train = hvdrl.distribute(lambda: (toy.first(), toy.train(step)))
    with warns_on_main(r"goes on .* tested with toy>=2,<3, and toy 3\.1 is installed"):
        assert train() == ("patched", -2)
    assert train() == ("patched", -2)


@on_ranks
def test_a_missing_name_raises_only_when_several_ranks_train_with_the_library(toy):
    del toy.second
    with warns_on_main("The adapter for toy is off"):
        assert hvdrl.distribute(lambda: (toy.first(), step()))() == ("plain", -2)
    problem = r"(?s)The job trains with toy.* needs toy\.second.* pip install 'toy>=2,<3'"
    with pytest.raises(hvdrl.SetupError, match=problem):
        hvdrl.distribute(lambda: toy.train(step))()

    @hvdrl.distribute
    def own_loop():
        network = toy.Network(1, 1)
        return step(), network

    with pytest.raises(hvdrl.SetupError, match=problem):
        own_loop()


@on_ranks
def test_a_name_that_is_missed_only_as_a_patch_runs(toy):
    with warns_on_main("goes on"):
        assert hvdrl.distribute(lambda: (toy.third(), toy.first(), step()))() == ("plain", "plain", -2)
    problem = r"(?s)The job trains with toy.* no attribute 'newer'.* pip install 'toy>=2,<3'"
    for train in (lambda: (toy.third(), toy.train(step)), lambda: (step(), toy.third())):
        with pytest.raises(hvdrl.SetupError, match=problem):
            hvdrl.distribute(train)()


def test_one_process_trains_although_a_name_is_missing(toy):
    del toy.second
    with pytest.warns(hvdrl.HvdrlWarning, match="The adapter for toy is off"):
        assert hvdrl.distribute(lambda: (toy.first(), toy.train(step)))() == ("plain", -1)


@on_ranks
def test_a_name_that_is_missing_from_a_later_import(toy, tmp_path, monkeypatch):
    (tmp_path / "toy_extras.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    @hvdrl.distribute
    def train():
        del sys.modules[__import__("toy_extras").__name__]
        assert toy.first() == "plain"
        toy.train(step)

    with warns_on_main("goes on"), pytest.raises(hvdrl.SetupError, match=r"needs toy_extras\.gone"):
        train()


def test_a_missing_name_in_the_tested_range_is_the_adapters_fault(toy):
    toy.__version__ = "2.5"
    del toy.second
    with pytest.raises(hvdrl.SetupError, match=r"needs toy\.second"):
        hvdrl.distribute(step)()


@pytest.mark.parametrize("names", ["toy", " TOY; test-versions", ["toy"]])
def test_an_adapter_that_is_turned_off(toy, names):
    assert hvdrl.distribute(lambda: (toy.first(), step()), disable_adapters=names)() == ("plain", -1)


def test_an_adapter_that_does_not_exist(toy):
    with pytest.raises(ValueError, match=r"'tot', and there is no such adapter. The installed ones are: toy"):
        hvdrl.distribute(step, disable_adapters="tot")()


@on_ranks
def test_a_newer_torch_warns_once_and_goes_on(monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda package: "3.0.0")
    versions.warn_of_untested_torch.cache_clear()
    with warns_on_main("goes on with torch 3.0.0"):
        assert hvdrl.distribute(step)() == -2
    assert hvdrl.distribute(step)() == -2
