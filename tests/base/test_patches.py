"""Patches pass through when inactive, and leave nothing behind."""

import functools
import types

import pytest

import hvdrl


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
