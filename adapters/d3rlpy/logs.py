"""d3rlpy's logger: rank 0 writes, every rank gets the same averaged metrics, and MLflow gets them too."""

import inspect
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import d3rlpy.base
from d3rlpy.logging import D3RLPyLogger, NoopAdapterFactory
from d3rlpy.metrics import EnvironmentEvaluator

from hvdrl.adapter import Axis, Patches, Session
from hvdrl.adapters.d3rlpy import pacing

_LOOP_SETTINGS = (
    "n_steps",
    "n_steps_per_epoch",
    "update_interval",
    "n_updates",
    "update_start_step",
    "random_steps",
)


@dataclass
class _Series:
    """Where one algorithm's curves stand."""

    algo: "weakref.ref[Any]"
    grad_step: int = 0
    """The algorithm's own count as its latest loop began."""
    env_steps: int | None = None
    """Of that loop, if it is online."""
    first_step: int = 0
    last_step: int = 0
    axis: Axis = field(default_factory=Axis)


class Logs:
    """Follows every logger that the job opens, and knows which algorithm it belongs to."""

    def __init__(self, patches: Patches) -> None:
        self._series: weakref.WeakKeyDictionary[Any, _Series] = weakref.WeakKeyDictionary()
        self._of_logger: weakref.WeakKeyDictionary[Any, _Series] = weakref.WeakKeyDictionary()
        self._last_policy: int | None = None
        patches.wrap_everywhere(d3rlpy.base, "save_config", self._save_config)
        patches.wrap(D3RLPyLogger, "__init__", self._open)
        patches.wrap(D3RLPyLogger, "add_params", self._add_params)
        patches.wrap(D3RLPyLogger, "commit", self._commit)
        patches.wrap(D3RLPyLogger, "save_model", self._save_model)

    def record_as(self, algo: Any) -> None:
        """The run's records are this algorithm's from now on."""
        Session.current().record.record_as(algo, self._step, type(algo).save, ".d3")

    def begin_loop(self, algo: Any, given: dict[str, Any]) -> None:
        self.record_as(algo)
        continues = algo not in self._series and algo.impl is not None and _policy(algo) == self._last_policy
        series = self._series.setdefault(algo, _Series(weakref.ref(algo), algo.grad_step))
        series.first_step = series.last_step = self._step(algo)  # A second `fit` continues the curves.
        series.grad_step = algo.grad_step
        series.env_steps = 0 if "env" in given else None
        settings = {name: given[name] for name in _LOOP_SETTINGS if name in given}
        if env := given.get("env") or given.get("eval_env"):
            settings["env"] = getattr(getattr(env, "spec", None), "id", type(env).__name__)
        evaluators = given.get("evaluators") or {}
        returns = [name for name, each in evaluators.items() if isinstance(each, EnvironmentEvaluator)]
        own = {"return": dict.fromkeys(returns, "evaluation")} | ({"continues": True} if continues else {})
        record = Session.current().record
        record.log_params({"d3rlpy": settings, "hvdrl": own})
        record.log_metrics({"hvdrl/online": "env" in given}, series.first_step)

    def count_on(self, algo: Any, axis: Axis) -> None:
        """The loop that has begun is logged in the script's steps."""
        self._series[algo].axis = axis

    def reach_env_step(self, algo: Any, step: int) -> None:
        self._series[algo].env_steps = step

    def save_model(self, algo: Any) -> None:
        if algo.impl is not None:
            self.record_as(algo)
            self._last_policy = _policy(algo)
            Session.current().record.log_file("model.d3", algo.save)

    def _step(self, algo: Any) -> int:
        if (series := self._series.get(algo)) is None:
            return 0
        done = algo.grad_step - series.grad_step if series.env_steps is None else series.env_steps
        return max(series.last_step, series.first_step + series.axis.to_whole(done))

    def reach(self, algo: Any, step: int) -> None:
        """For epochs that an earlier launch has logged."""
        series = self._series[algo]
        series.last_step = series.first_step + series.axis.to_whole(step)

    def _save_model(self, original: Callable[..., None], logger: D3RLPyLogger, step: int, algo: Any) -> None:
        series = self._of_logger.get(logger)
        original(logger, series.axis.to_whole(step) if series else step, algo)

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
        self._of_logger[logger] = self._series.setdefault(algo, _Series(weakref.ref(algo)))
        if folder := getattr(logger.adapter, "logdir", None):
            session.record.note("logs", folder)
        session.model.attach({type(algo).__name__: algo.impl.modules}, vars(algo.config))

    def _add_params(
        self, original: Callable[..., None], logger: D3RLPyLogger, params: dict[str, Any]
    ) -> None:
        series = self._of_logger.get(logger)
        original(logger, params | (pacing.retuned(series.algo()) if series else {}))
        config = params.get("config", {})
        own = {name: value for name, value in params.items() if name != "config"}
        Session.current().record.log_params(
            {"d3rlpy": {**own, "type": config.get("type"), **config.get("params", {})}}
        )

    def _commit(self, original: Callable[..., Any], logger: D3RLPyLogger, epoch: int, step: int) -> Any:
        session, group, buffer = Session.current(), Session.current().group, logger._metrics_buffer
        if group.size > 1:
            own = {name: (float(sum(values)), len(values)) for name, values in buffer.items()}
            ranks = group.gather("average d3rlpy's metrics", own).values()
            buffer.clear()
            for name in dict.fromkeys(name for totals in ranks for name in totals):
                buffer[name] = [_pooled([totals[name] for totals in ranks if name in totals])]
        series = self._of_logger.get(logger)
        step = series.axis.to_whole(step) if series else step
        metrics = original(logger, epoch, step)
        if series:
            series.last_step = series.first_step + step
            self.record_as(series.algo())
            session.record.log_metrics(metrics, series.last_step)
        return metrics


def _policy(algo: Any) -> int:
    """A checksum of the network that acts. A new algorithm that starts with it goes on with that training."""
    modules = vars(algo.impl.modules)
    found = next((modules[name] for name in ("policy", "imitator", "q_funcs") if name in modules), None)
    parts = [part.detach().float().cpu().numpy() for part in found.parameters()] if found is not None else []
    return zlib.crc32(b"".join(part.tobytes() for part in parts)) if parts else id(algo)


def _pooled(totals: list[tuple[float, int]]) -> float:
    if len(set(totals)) == 1:  # Such as an evaluator's score, which should not pick up a rounding error.
        totals = totals[:1]
    return sum(total for total, _ in totals) / sum(count for _, count in totals)
