"""d3rlpy's logger: rank 0 writes, every rank gets the same averaged metrics, and MLflow gets them too."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import d3rlpy.base
from d3rlpy.logging import D3RLPyLogger, NoopAdapterFactory

from hvdrl.adapter import Patches, Session


@dataclass
class _Series:
    """One algorithm's place in the run. A job's later algorithms get a prefix."""

    prefix: str
    first_step: int = 0
    last_step: int = 0


class Logs:
    """Follows every logger that the job opens, and knows which algorithm it belongs to."""

    def __init__(self, patches: Patches) -> None:
        self._series: weakref.WeakKeyDictionary[Any, _Series] = weakref.WeakKeyDictionary()
        self._of_logger: weakref.WeakKeyDictionary[Any, _Series] = weakref.WeakKeyDictionary()
        self._count = 0
        patches.wrap_everywhere(d3rlpy.base, "save_config", self._save_config)
        patches.wrap(D3RLPyLogger, "__init__", self._open)
        patches.wrap(D3RLPyLogger, "add_params", self._add_params)
        patches.wrap(D3RLPyLogger, "commit", self._commit)

    def save_model(self, algo: Any) -> None:
        if algo in self._series:
            name = f"{self._series[algo].prefix.replace('/', '_')}model.d3"
            Session.current().log_file(name, algo.save)

    def reach(self, algo: Any, step: int) -> None:
        """For epochs that an earlier launch has logged."""
        self._series[algo].last_step = self._series[algo].first_step + step

    def _open(
        self, original: Callable[..., None], logger: D3RLPyLogger, /, *args: Any, **kwargs: Any
    ) -> None:
        call = inspect.signature(original).bind(logger, *args, **kwargs)
        if Session.current().rank:
            call.arguments["adapter_factory"] = NoopAdapterFactory()
        original(*call.args, **call.kwargs)
        if "algo" in call.arguments:
            self._begin(call.arguments["algo"], logger)

    def _save_config(self, original: Callable[..., None], alg: Any, logger: D3RLPyLogger) -> None:
        """d3rlpy 2.6 opens its logger before it builds the networks, and tells it no algorithm."""
        if logger not in self._of_logger:
            self._begin(alg, logger)
        original(alg, logger)

    def _begin(self, algo: Any, logger: D3RLPyLogger) -> None:
        session = Session.current()
        if algo not in self._series:
            self._count += 1
            self._series[algo] = _Series(f"{type(algo).__name__}_{self._count}/" if self._count > 1 else "")
        series = self._of_logger[logger] = self._series[algo]
        series.first_step = series.last_step  # A second `fit` continues the curves.
        if folder := getattr(logger.adapter, "logdir", None):
            session.note("checkpoints", folder)
        session.attach({type(algo).__name__: algo.impl.modules})

    def _add_params(
        self, original: Callable[..., None], logger: D3RLPyLogger, params: dict[str, Any]
    ) -> None:
        original(logger, params)
        config = params.get("config", {})
        own = {name: value for name, value in params.items() if name != "config"}
        prefix = self._of_logger[logger].prefix if logger in self._of_logger else ""
        Session.current().log_params(
            {f"{prefix}d3rlpy": {**own, "type": config.get("type"), **config.get("params", {})}}
        )

    def _commit(self, original: Callable[..., Any], logger: D3RLPyLogger, epoch: int, step: int) -> Any:
        session, group, buffer = Session.current(), Session.current().group, logger._metrics_buffer
        if group.size > 1:
            own = {name: (float(sum(values)), len(values)) for name, values in buffer.items()}
            ranks = group.gather("average d3rlpy's metrics", own).values()
            buffer.clear()
            for name in dict.fromkeys(name for totals in ranks for name in totals):
                buffer[name] = [_pooled([totals[name] for totals in ranks if name in totals])]
        metrics = original(logger, epoch, step)
        if series := self._of_logger.get(logger):
            series.last_step = series.first_step + step
            session.log_metrics(
                {series.prefix + name: value for name, value in metrics.items()}, series.last_step
            )
        return metrics


def _pooled(totals: list[tuple[float, int]]) -> float:
    if len(set(totals)) == 1:  # Such as an evaluator's score, which should not pick up a rounding error.
        totals = totals[:1]
    return sum(total for total, _ in totals) / sum(count for _, count in totals)
