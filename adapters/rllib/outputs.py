"""Every rank gets the same results from `train`. The log folder and saved checkpoints are rank 0's."""

import math
import numbers
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import attrgetter
from statistics import fmean
from typing import Any

import torch
from ray.rllib.algorithms.algorithm import Algorithm

import hvdrl
from hvdrl.adapter import Patches, Session

_LOGGED = ("env_runners", "learners", "evaluation")
_Path = tuple[Any, ...]


def install(patches: Patches) -> None:
    """Pool the results of `train`, and redirect the other ranks' files."""
    session = Session.current()
    patches.wrap(Algorithm, "train", _train)
    if hvdrl.size() > 1:
        patches.wrap(Algorithm, "save_to_path", _save)
        patches.wrap(Algorithm, "restore_from_path", _load)
        patches.wrap(Algorithm, "from_checkpoint", _load)
    if session.rank:
        patches.wrap(Algorithm, "_setup_logdir", partial(_scratch_folder, patches))


def record_as(algorithm: Any) -> None:
    """The run's records are this algorithm's from now on."""
    Session.current().record.record_as(algorithm, attrgetter("iteration"), _save_module, ".pt")


def _save_module(algorithm: Any, path: str) -> None:
    torch.save(algorithm.get_module().state_dict(), path)


def _train(original: Callable[..., Any], algorithm: Any) -> dict[str, Any]:
    record_as(algorithm)
    session, result = Session.current(), original(algorithm)
    session.record.count_env_steps(int(result.get("env_runners", {}).get("num_env_steps_sampled", 0)))
    session.model.check()
    ranks = session.group.gather("average RLlib's results", dict(_numbers(result, ()))).values()
    logged = {}
    for path in dict.fromkeys(path for found in ranks for path in found):
        value = _pooled(str(path[-1]), [found[path] for found in ranks if path in found])
        reduce(lambda inner, key: inner.setdefault(key, {}), path[:-1], result)[path[-1]] = value
        if path[0] in _LOGGED and not math.isnan(value) and not any("timer" in str(key) for key in path):
            logged["/".join(map(str, path))] = value
    session.record.log_metrics(logged, result["training_iteration"])
    return result


def _numbers(result: dict[Any, Any], path: _Path) -> Iterator[tuple[_Path, Any]]:
    for key, value in result.items():
        if isinstance(value, dict) and key != "config":
            yield from _numbers(value, (*path, key))
        elif isinstance(value, numbers.Real) and key != "pid":
            yield (*path, key), value


def _pooled(name: str, values: list[Any]) -> Any:
    """Counts stay per rank, and are rank 0's."""
    known = [value for value in values if not math.isnan(value)] or values[:1]
    if name.endswith(("_min", "_max")):
        return min(known) if name.endswith("_min") else max(known)
    return known[0] if isinstance(known[0], numbers.Integral) or len(known) == 1 else fmean(known)


def _save(original: Callable[..., str], algorithm: Any, path: Any = None, **kwargs: Any) -> str:
    own = Session.current().disk.path_for_writing(path) if "://" not in str(path) else path
    saved = original(algorithm, own, **kwargs)
    return saved if own is path else os.fspath(path)


def _load(original: Callable[..., Any], owner: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(owner, Session.current().disk.path_for_reading(path), *args, **kwargs)


def _scratch_folder(patches: Patches, original: Callable[..., None], algorithm: Any) -> None:
    folder = tempfile.TemporaryDirectory(prefix="hvdrl-rllib-", ignore_cleanup_errors=True)
    patches.on_undo(folder.cleanup)
    algorithm._logdir = folder.name
