"""The `Algorithm`: what is refused, its seed, and the decisions of its training loop."""

import math
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm, TrainIterCtx
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.connectors.env_to_module import MeanStdFilter

import hvdrl
from hvdrl.adapter import Patches, Session, derive_seed
from hvdrl.adapters.rllib import learner, outputs
from hvdrl.adapters.rllib.resuming import Resuming

_WARM_UP = "num_steps_sampled_before_learning_starts"


def install(patches: Patches) -> None:
    """Patch the algorithm, its learner and its outputs."""
    patches.wrap(Algorithm, "setup", _set_up)
    outputs.install(patches)
    Resuming(patches)
    if hvdrl.size() > 1:
        learner.install(patches)
        patches.wrap(TrainIterCtx, "should_stop", _end_iteration_together)
        patches.wrap(DQN, "training_step", _warm_up_together)
        patches.wrap(MeanStdFilter, "__init__", _refuse_filter)
        patches.wrap(tune.Tuner, "fit", _refuse_tune)
        patches.wrap_everywhere(tune, "run", _refuse_tune)


def _set_up(original: Callable[..., None], algorithm: Any, config: Any) -> None:
    session, name = Session.current(), type(algorithm).__name__
    if session.distributed:
        _require_supported(algorithm, config)
    if session.rank and config.seed is not None:  # The env runners seed themselves, in other processes.
        vars(config)["seed"] = vars(algorithm.config)["seed"] = derive_seed(config.seed, session.rank, 30)
    outputs.record_as(algorithm)
    session.work.whole_batch(config.minibatch_size or config.total_train_batch_size, name)
    session.work.cannot_scale("RLlib")
    settings = {
        key: v for key, v in vars(config).items() if isinstance(v, (int, float, str)) and key[0] != "_"
    }
    session.record.log_params({"rllib": {"type": name, **settings}})
    original(algorithm, config)


def _require_supported(algorithm: Any, config: Any) -> None:
    new_stack = config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2
    for refused, what, fix in [
        (not isinstance(algorithm, (PPO, DQN)), type(algorithm).__name__, "Use PPO, SAC or DQN"),
        (config.is_offline, "RLlib's offline data", "Train on it in one process"),
        (not new_stack, "RLlib's old API stack", "Remove the call to api_stack()"),
        (
            config.num_learners,
            f"num_learners={config.num_learners}",
            "Set it to 0: the ranks are the learners",
        ),
    ]:
        if refused:
            raise hvdrl.UnsupportedError(f"{what} is not supported on several ranks. {fix}.")


def _end_iteration_together(original: Callable[..., bool], context: Any, results: Any) -> bool:
    """An iteration lasts for a least time, or a least number of steps."""
    return Session.current().group.all("end the iteration", original(context, results))


def _warm_up_together(original: Callable[..., None], algorithm: Any) -> None:
    """RLlib compares its own count with the limit after it has sampled. This decides before, for all ranks."""
    settings, metrics = vars(algorithm.config), algorithm.metrics
    if algorithm.config.count_steps_by == "agent_steps":
        own = sum(metrics.peek(("env_runners", "num_agent_steps_sampled_lifetime"), default={}).values())
    else:
        own = metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0)
    limit = settings[_WARM_UP]
    settings[_WARM_UP] = (
        0 if min(Session.current().group.gather("fill the buffers", own).values()) >= limit else math.inf
    )
    try:
        original(algorithm)
    finally:
        settings[_WARM_UP] = limit


def _refuse_filter(*args: Any, **kwargs: Any) -> None:
    raise hvdrl.UnsupportedError(
        "MeanStdFilter is not supported on several ranks, where each would normalise by its own statistics. "
        "Scale the observations by fixed numbers, in a wrapper of the environment."
    )


def _refuse_tune(*args: Any, **kwargs: Any) -> None:
    raise hvdrl.UnsupportedError(
        "Ray Tune trains in processes of its own, so each rank would train another model. "
        "Call config.build_algo(), and then its train() in a loop."
    )
