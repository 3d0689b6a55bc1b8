"""Runs a script's `train()` and records what happens. Arguments: the mode, the library and the script.

It is started by path, and takes nothing from hvdrl's own checks, because one mode runs where hvdrl is absent.
"""

import json
import os
import pickle
import runpy
import sqlite3
import sys
import traceback
import types
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves


class Recorder:
    """Watches the steps, the batches and the files of this process."""

    def __init__(self) -> None:
        self.models: list[int] = []
        self.inputs: list[int | None] = []
        self.written: set[str] = set()
        self._batch: int | None = None
        self._folder = Path.cwd()
        register_optimizer_step_post_hook(self._stepped)
        torch.nn.modules.module.register_module_forward_pre_hook(self._called)
        sys.addaudithook(self._audit)

    def _stepped(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self.models.append(_checksum([params, [dict(optimizer.state.get(param, {})) for param in params]]))
        self.inputs.append(self._batch)
        self._batch = None

    def _called(self, module: torch.nn.Module, inputs: Any) -> None:
        trained = any(param.requires_grad for param in module.parameters(recurse=False))
        if self._batch is None and trained and torch.is_grad_enabled() and any(map(torch.is_tensor, inputs)):
            self._batch = _checksum(inputs)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = Path(os.path.abspath(os.fsdecode(arguments[0])))
            if path.is_relative_to(self._folder):
                self.written.add(str(path.relative_to(self._folder)))


def _checksum(tree: Any) -> int:
    tensors = (
        leaf.detach().to_dense().cpu().reshape(-1) for leaf in tree_leaves(tree) if torch.is_tensor(leaf)
    )
    return zlib.crc32(
        pickle.dumps([t.contiguous().view(torch.uint8).numpy().tobytes() for t in tensors if len(t)])
    )


def _functions() -> Iterator[tuple[str, types.FunctionType]]:
    """Each that a loaded module, or a class in one, holds. Lazy modules are not woken."""
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), types.ModuleType):
            continue
        for key, value in list(object.__getattribute__(module, "__dict__").items()):
            own_class = issubclass(type(value), type) and vars(value).get("__module__") == name
            for inner, thing in list(vars(value).items()) if own_class else [("", value)]:
                if type(thing) in (property, staticmethod, classmethod):
                    thing = thing.fget if type(thing) is property else thing.__func__
                if type(thing) is types.FunctionType:
                    yield f"{name}.{key}.{inner}".rstrip("."), thing


def _plainly(train: Callable[[], None]) -> tuple[int, tuple[str, ...]]:
    train()
    return 0, ()


def _in_job(train: Callable[[], None], library: str) -> tuple[int, tuple[str, ...]]:
    """Returns the rank, and the modules whose functions must be gone afterwards."""
    from hvdrl.api import collectives, distribute, identity

    entries = list(metadata.entry_points(group="hvdrl.adapters", name=library))
    if not entries:
        sys.exit(f"No installed package has an entry point {library!r} in the group hvdrl.adapters.")
    distribute.distribute(train)()
    if library not in sys.modules:
        sys.exit(f"The script never imported {library}, so its adapter was not turned on.")
    collectives.barrier()
    return identity.rank(), ("hvdrl.", f"{entries[0].module}.")


def _divided(mode: str, train: Callable[[], None], root: Path) -> None:
    """The ranks record their steps under `batch="split"`, unless that is refused. One process then replays them."""
    from hvdrl.adapter.conformance import steps
    from hvdrl.api import distribute, identity
    from hvdrl.errors import UnsupportedError

    if mode == "split":
        with suppress(UnsupportedError):
            with steps.recorded() as found:
                distribute.distribute(train, batch="split")()
            (root / f"steps.{identity.rank()}").write_bytes(pickle.dumps(found))
        return
    with steps.replayed(
        [pickle.loads(path.read_bytes()) for path in sorted(root.glob("steps.*"))]
    ) as findings:
        distribute.distribute(train)()
    (root / "findings.json").write_text(json.dumps(findings))


def _try_loading(load: Callable[[], None], folder: Path) -> str:
    os.chdir(folder)
    try:
        load()
    except Exception as error:
        return "".join(traceback.format_exception_only(error)).strip()
    return ""


def _count_runs(store: Path) -> int:
    if not store.exists():
        return 0
    with closing(sqlite3.connect(store)) as database:
        return int(database.execute("select count(*) from runs").fetchone()[0])


def main(mode: str, library: str, script: str) -> None:
    """`mode` is "ranks", "one", "plain", "split" or "replay". The record goes beside the working directory."""
    folder = Path.cwd()
    sys.path[0], sys.argv = os.path.dirname(script), [script]
    if mode == "plain":
        sys.modules.update(dict.fromkeys(["hvdrl", "horovod"]))  # type: ignore[arg-type]
    functions = runpy.run_path(script)
    if mode in ("split", "replay"):
        return _divided(mode, functions["train"], folder.parent)
    recorder = Recorder()
    before = dict(_functions())
    with warnings.catch_warnings(record=True) as caught:
        rank, ours = _plainly(functions["train"]) if mode == "plain" else _in_job(functions["train"], library)
    after = dict(_functions())
    record = {
        "models": list(recorder.models),
        "inputs": list(recorder.inputs),
        "written": sorted(recorder.written),
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()),
        "changed": [
            name for name in before if name.startswith(f"{library}.") and after.get(name) is not before[name]
        ],
        "left": [
            name
            for name, function in after.items()
            if f"{function.__globals__.get('__name__')}.".startswith(ours)
            and not name.startswith((*ours, "__main__"))
        ],
        "warnings": [str(found.message) for found in caught if found.category.__name__ == "HvdrlWarning"],
        "runs": _count_runs(folder.parent / f"{mode}.db"),
        "load_error": _try_loading(functions["load"], folder.parent / "ranks") if mode == "plain" else "",
    }
    (folder.parent / f"{mode}.{rank}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
