"""Offline training: `fitter`, and `fit`. d3rlpy's own loop runs; only its arguments change."""

import inspect
from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

from d3rlpy.algos import QLearningAlgoBase, TransformerAlgoBase
from d3rlpy.algos.transformer.torch import DiscreteDecisionTransformerImpl

import hvdrl
from hvdrl.adapter import Patches, Session, user_frames, warn
from hvdrl.adapters.d3rlpy import datasets, evaluators, pacing, resuming, speedups, splitting
from hvdrl.adapters.d3rlpy.learnable import Algo, require_supported
from hvdrl.adapters.d3rlpy.logs import Logs

Epochs = Generator[tuple[int, dict[str, float]], None, None]


def install(patches: Patches, logs: Logs) -> None:
    """Wrap the offline loops, and count the samples of each update."""
    patches.wrap(QLearningAlgoBase, "fitter", partial(_fitter, patches, logs))
    patches.wrap(TransformerAlgoBase, "fit", partial(_fit_transformer, logs))
    for base in (QLearningAlgoBase, TransformerAlgoBase):
        patches.wrap(base, "update", _count_samples)
    if hvdrl.size() > 1:
        speedups.install(patches)
        evaluators.install(patches)
        splitting.install(patches)
        patches.wrap(DiscreteDecisionTransformerImpl, "inner_update", _agree_on_tokens)


def _fitter(
    patches: Patches, logs: Logs, original: Callable[..., Epochs], algo: Algo, /, *a: Any, **k: Any
) -> Epochs:
    _require_job(patches)
    if not patches.active:
        yield from original(algo, *a, **k)
        return
    session = Session.current()
    in_fit = next(user_frames()).f_code is inspect.unwrap(QLearningAlgoBase.fit).__code__
    call = _bind(logs, original, in_fit, algo, *a, **k)
    dataset = call.arguments["dataset"]
    # A script that stops early may never close this generator.
    save = partial(logs.save_model, algo)
    withdraw = session.on_close(save)
    # A script may leave its own loop over `fitter` at any epoch, so there the end is found as for a plain loop.
    with (
        session.model.training_call() if in_fit else nullcontext(),
        pacing.paced(algo, call.arguments) as pace,
        resuming.offline(algo, call.arguments, pace.axis) as resumption,
    ):
        logs.count_on(algo, pace.axis)
        for result in original(*call.args, **call.kwargs):
            if resumption.skipping:
                logs.reach(algo, resumption.step)
                # `fit` returns all epochs' metrics. A script's own loop has acted on those of earlier launches.
                yield from resumption.results[result[0] - 1 : result[0]] if in_fit else ()
                continue
            if patches.active:
                session.model.check()
            resumption.results.append((result[0], {name: float(value) for name, value in result[1].items()}))
            with pace.sooner.undone():
                yield result
            _require_job(patches)
            if patches.active:
                logs.record_as(algo)
            if isinstance(dataset, datasets.RankDataset):
                dataset.start_epoch()
    if patches.active:
        withdraw()
        save()
        if not in_fit:
            session.model.end_training()


def _bind(
    logs: Logs, original: Callable[..., Any], in_fit: bool, algo: Algo, /, *a: Any, **k: Any
) -> inspect.BoundArguments:
    """The call's arguments, as this rank should have them."""
    session = Session.current()
    call = inspect.signature(original).bind(algo, *a, **k)
    call.apply_defaults()
    given = call.arguments
    require_supported(algo, given)
    logs.begin_loop(algo, given)
    if given["n_steps"] < given["n_steps_per_epoch"] and session.rank == 0:
        warn(
            f"n_steps={given['n_steps']} is below n_steps_per_epoch={given['n_steps_per_epoch']}, so d3rlpy "
            "trains nothing. Lower n_steps_per_epoch."
        )
    batch_size = session.work.batch_size(algo.batch_size)
    session.record.log_dataset(given["dataset"], datasets.contents)
    if session.distributed:
        whole = given["dataset"]
        given["dataset"] = datasets.prepare(session, algo, whole, batch_size, _edits(given, in_fit))
        given["show_progress"] = given["show_progress"] and session.rank == 0
        if given.get("evaluators"):
            given["evaluators"] = {
                name: evaluators.shared(e, whole) for name, e in given["evaluators"].items()
            }
    return call


def _edits(given: dict[str, Any], in_fit: bool) -> datasets.Edits:
    if given["callback"]:
        return "between steps"
    return "never" if in_fit and not given.get("epoch_callback") else "between epochs"


def _require_job(patches: Patches) -> None:
    if not patches.active and hvdrl.size() > 1:
        raise hvdrl.UnsupportedError(
            "This fitter has outlived its job, so the ranks would train apart. "
            "Loop over it inside the decorated function."
        )


def _count_samples(original: Callable[..., Any], algo: Algo, batch: Any) -> Any:
    Session.current().record.count_samples(len(batch))
    return pacing.update(original, algo, batch)


def _fit_transformer(logs: Logs, original: Callable[..., None], algo: Algo, /, *a: Any, **k: Any) -> None:
    call = _bind(logs, original, True, algo, *a, **k)
    with Session.current().model.training_call(), pacing.paced(algo, call.arguments) as pace:
        logs.count_on(algo, pace.axis)
        check_after_each_epoch(call.arguments)
        with resuming.offline(algo, call.arguments, pace.axis):
            original(*call.args, **call.kwargs)
    logs.save_model(algo)


def check_after_each_epoch(given: dict[str, Any], on_step: Callable[[int], object] = int) -> None:
    """For loops that are no generators. The check comes before their evaluation and their checkpoint."""
    own = given["callback"]

    @wraps(own or (lambda: None), assigned=(), updated=())
    def callback(algo: Algo, epoch: int, step: int) -> None:
        on_step(step)
        if own:
            own(algo, epoch, step)
        if step % given["n_steps_per_epoch"] == 0:
            Session.current().model.check()

    given["callback"] = callback


def _agree_on_tokens(original: Callable[..., Any], impl: Any, batch: Any, grad_step: int) -> Any:
    """The discrete decision transformer's learning rate follows a count of the tokens in its batches."""
    own = int(batch.masks.sum())
    counts = Session.current().group.gather("count tokens", own).values()
    options = Session.current().options
    impl._tokens += sum(counts) // (1 if options.batch == "split" or options.sooner else len(counts)) - own
    return original(impl, batch, grad_step)
