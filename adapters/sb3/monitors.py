"""`Monitor`'s files. Each rank has its own, and a resumed job goes on in them."""

import fcntl
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import SubprocVecEnv

import hvdrl
from hvdrl.adapter import Patches, Session

_WIPED = "hvdrl_monitor_files"
# By writer. They are this launch's, so they must not be attributes, which a checkpoint holds.
_starts: WeakKeyDictionary[Any, tuple[float | None, str]] = WeakKeyDictionary()
_shifts: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


def install(patches: Patches) -> None:
    """Patch `Monitor` here, and in the workers of each `SubprocVecEnv`."""
    _patch(patches, Session.current().rank, [])
    patches.wrap(SubprocVecEnv, "__init__", _start_workers)


def _patch(patches: Patches, rank: int, wiped: list[str]) -> None:
    patches.wrap(ResultsWriter, "__init__", partial(_open, rank, wiped))
    patches.wrap(ResultsWriter, "write_row", _write_row)


def _open(
    rank: int,
    wiped: list[str],
    original: Callable[..., None],
    writer: Any,
    filename: str = "",
    header: Any = None,
    extra_keys: Any = (),
    override_existing: bool = True,
) -> None:
    filename = _own_name(os.fspath(filename), rank)
    if rank:
        hvdrl.local(Path(os.path.realpath(filename)))
    original(writer, filename, header, extra_keys, override_existing)
    if override_existing:
        wiped.append(os.path.realpath(filename))
        # So that its rows come after those that a checkpoint puts back.
        fcntl.fcntl(writer.file_handler, fcntl.F_SETFL, os.O_APPEND)
        _starts.setdefault(writer, ((header or {}).get("t_start"), os.path.realpath(filename)))


def _own_name(filename: str, rank: int) -> str:
    """Beside rank 0's, where `load_results` finds it."""
    ending = f"rank{rank}.{Monitor.EXT}" if rank else Monitor.EXT
    if filename.endswith(ending):
        return filename
    if os.path.isdir(filename):
        return os.path.join(filename, ending)
    stem = filename.removesuffix(Monitor.EXT)
    return stem + ("" if rank and (stem.endswith((".", os.sep)) or not stem) else ".") + ending


def _write_row(original: Callable[..., None], writer: Any, epinfo: dict[str, float]) -> None:
    """A row's time counts from the one in the file's first line, which after a resume is the first launch's."""
    start, path = _starts.pop(writer, (None, ""))
    if start is not None and os.path.isfile(path):
        with open(path) as file:
            _shifts[writer] = start - json.loads(file.readline()[1:] or "{}").get("t_start", start)
    shift = _shifts.get(writer, 0)
    original(writer, epinfo | {"t": round(epinfo["t"] + shift, 6)} if shift else epinfo)


def _start_workers(original: Callable[..., None], envs: Any, env_fns: Any, *a: Any, **k: Any) -> None:
    session = Session.current()
    if not session.rank and not session.options.checkpoint_dir:
        return original(envs, env_fns, *a, **k)
    original(envs, [partial(_make_in_worker, session.rank, make) for make in env_fns], *a, **k)
    for paths in envs.get_attr(_WIPED):
        for path in paths:
            session.disk.keep_log(path)


def _make_in_worker(rank: int, make: Callable[[], Any]) -> Any:
    wiped: list[str] = []
    _patch(Patches(), rank, wiped)
    env = make()
    setattr(env, _WIPED, wiped)
    return env
