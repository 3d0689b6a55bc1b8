"""The names that the manual shows stay. A line leaves `fixtures/surface.txt` only with an upgrade step."""

import inspect
import re
import sys

import pytest

import hvdrl
from hvdrl import adapter
from hvdrl.adapter import parts
from hvdrl.cli import commands
from hvdrl.options import PREFIX, Options
from tests.support.processes import ROOT

MANUAL = "".join((ROOT / "docs" / name).read_text() for name in ("api.md", "adapters.md"))
PARTS = (parts.Model, parts.Data, parts.Work, parts.Record, parts.Disk)


def describe(name, thing):
    if inspect.isclass(thing):
        yield f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
        for kind in (thing, *PARTS * (thing is adapter.Session)):
            for member in vars(kind):
                if not member.startswith("_") and re.search(rf"[`.]{member}[`(]", MANUAL):
                    yield from describe(f"{name}.{member}", getattr(kind, member))
    elif callable(thing):
        yield f"{name}()"
        for place, found in enumerate(inspect.signature(thing).parameters.values()):
            position = "" if found.kind is found.KEYWORD_ONLY else f" {place}"
            default = (
                ""
                if found.default is found.empty or type(found.default) is object
                else f" = {found.default!r}"
            )
            yield f"{name}: {found.kind.name.lower()}{position} {found.name}{default}"
    else:
        yield name


def surface():
    for name in [*hvdrl.__all__, "all", "any", "sum"]:
        yield from describe(name, getattr(hvdrl, name))
    for name in sorted({*adapter.__all__} - {*hvdrl.__all__}):
        yield from describe(f"adapter.{name}", getattr(adapter, name))
    for name, default in vars(Options()).items():
        yield f"{PREFIX}{name.upper()} = {default!r}"
    for name, command in commands.commands.items():
        yield f"hvdrl {name}"
        for param in command.params:
            for word in (*param.opts, *param.secondary_opts, *getattr(param.type, "choices", ())):
                yield f"hvdrl {name} {word}"


def test_names_signatures_flags_and_variables():
    assert set(surface()) == set((ROOT / "tests/fixtures/surface.txt").read_text().splitlines())


@pytest.mark.parametrize("action", ["import hvdrl", "from hvdrl.cli import commands; commands(['--help'])"])
def test_nothing_heavy_is_loaded(launch, action):
    heavy = "{'torch', 'horovod', 'mlflow', 'mpi4py'}"
    ended = launch(
        sys.executable, "-c", f"import sys\ntry: {action}\nfinally: print({heavy} & set(sys.modules))"
    )
    assert (ended.code, ended.out.splitlines()[-1]) == (0, "set()"), ended
