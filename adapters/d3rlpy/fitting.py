"""`fitter`, and through it `fit`. d3rlpy's own loop runs; only its arguments change."""

import inspect
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from d3rlpy.algos import QLearningAlgoBase, TransformerAlgoBase

import hvdrl
from hvdrl import jobs
from hvdrl.adapters.d3rlpy import datasets, speedups
from hvdrl.adapters.d3rlpy.learnable import Algo, require_supported
from hvdrl.adapters.d3rlpy.logs import Logs
from hvdrl.errors import warn
from hvdrl.plugins.patches import Patches

Epochs = Generator[tuple[int, dict[str, float]], None, None]


def install(patches: Patches, logs: Logs) -> None:
    patches.wrap(QLearningAlgoBase, "fitter", partial(_fitter, patches, logs))
    patches.wrap(QLearningAlgoBase, "update", _count_samples)
    if jobs.require().together:
        speedups.install(patches)
        patches.wrap(QLearningAlgoBase, "fit_online", partial(_refuse, "fit_online"))
        patches.wrap(TransformerAlgoBase, "fit", partial(_refuse, "A decision transformer's fit"))


def _fitter(
    patches: Patches, logs: Logs, original: Callable[..., Epochs], algo: Algo, /, *a: Any, **k: Any
) -> Epochs:
    _require_job(patches)
    if not patches.active:
        yield from original(algo, *a, **k)
        return
    job = jobs.require()
    call = inspect.signature(original).bind(algo, *a, **k)
    call.apply_defaults()
    given = call.arguments
    require_supported(algo)
    if given["n_steps"] < given["n_steps_per_epoch"] and job.group.rank == 0:
        warn(
            f"n_steps={given['n_steps']} is below n_steps_per_epoch={given['n_steps_per_epoch']}, so d3rlpy "
            "trains nothing. Lower n_steps_per_epoch."
        )
    batch_size = job.local_batch(algo.batch_size)
    if job.together:
        whole = given["dataset"]
        given["dataset"] = datasets.prepare(job, algo, whole, batch_size)
        given["show_progress"] = given["show_progress"] and job.group.rank == 0
        given["evaluators"] = {name: _on_main(e, whole) for name, e in (given["evaluators"] or {}).items()}

    # A script that stops early may never close this generator.
    save = partial(logs.save_model, algo)
    job.on_close.append(save)
    for result in original(*call.args, **call.kwargs):
        if patches.active:
            job.check()
        yield result
        _require_job(patches)
    if patches.active:
        job.on_close.remove(save)
        save()


def _require_job(patches: Patches) -> None:
    if not patches.active and hvdrl.size() > 1:
        raise hvdrl.UnsupportedError(
            "This fitter has outlived its job, so the ranks would train apart. "
            "Loop over it inside the decorated function."
        )


def _on_main(evaluator: Callable[..., float], whole: Any) -> Callable[..., float]:
    @hvdrl.main_only
    def evaluate(algo: Algo, shard: Any) -> float:
        return evaluator(algo, whole)

    return evaluate


def _count_samples(original: Callable[..., Any], algo: Algo, batch: Any) -> Any:
    jobs.require().samples += len(batch)
    return original(algo, batch)


def _refuse(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if jobs.require().together:
        raise hvdrl.UnsupportedError(
            f"{name} is not supported on several ranks. Run it in one process, or in a @hvdrl.main_only function."
        )
    return original(*args, **kwargs)
