"""d3rlpy's own evaluators and `eval_env` are shared among the ranks. Rank 0 runs any other evaluator."""

import copy
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from d3rlpy.algos.qlearning import base as qlearning
from d3rlpy.algos.transformer import base as transformer
from d3rlpy.metrics import evaluators

import hvdrl
from hvdrl.adapter import Patches, Session, fingerprint

Evaluator = Callable[[Any, Any], float]

# Each is a mean over the transitions of some episodes.
_MEANS = (
    evaluators.TDErrorEvaluator,
    evaluators.DiscountedSumOfAdvantageEvaluator,
    evaluators.AverageValueEstimationEvaluator,
    evaluators.ContinuousActionDiffEvaluator,
    evaluators.DiscreteActionMatchEvaluator,
    evaluators.CompareContinuousActionDiffEvaluator,
    evaluators.CompareDiscreteActionMatchEvaluator,
)


def install(patches: Patches) -> None:
    """Only the names that the training loops call. A script's own call may be one rank's alone."""
    patches.wrap(qlearning, "evaluate_qlearning_with_environment", _play)
    patches.wrap(transformer, "evaluate_transformer_with_environment", _play)


def shared(evaluator: Any, whole: Any) -> Evaluator:
    """What the loop is to call in its place, with this rank's shard."""
    if type(evaluator) is evaluators.EnvironmentEvaluator:
        return lambda algo, shard: _play(
            evaluators.evaluate_qlearning_with_environment,
            algo,
            evaluator._env,
            evaluator._n_trials,
            epsilon=evaluator._epsilon,
        )
    if type(evaluator) in (*_MEANS, evaluators.InitialStateValueEstimationEvaluator):
        return partial(_over_episodes, evaluator, whole)
    return lambda algo, shard: hvdrl.main_only(evaluator)(algo, whole)


def _play(original: Callable[..., float], algo: Any, env: Any, n_trials: int = 10, **kwargs: Any) -> float:
    session = Session.current()
    if not session.distributed:
        return original(algo, env, n_trials, **kwargs)
    return fmean(
        session.data.play(env, n_trials, lambda n: [original(algo, env, 1, **kwargs) for _ in range(n)])
    )


def _over_episodes(evaluator: Any, whole: Any, algo: Any, shard: Any) -> float:
    group, episodes = Session.current().group, evaluator._episodes or whole.episodes
    if not group.agree("compare the evaluator's episodes", fingerprint([e.rewards for e in episodes])):
        return hvdrl.main_only(evaluator)(algo, whole)
    own = copy.copy(evaluator)
    own._episodes = list(episodes)[group.position :: len(group.active)]
    if type(own) in _MEANS:
        weight = sum(episode.transition_count for episode in own._episodes)
    else:  # It takes the first state of each window.
        weight = sum(-(-len(episode) // evaluators.WINDOW_SIZE) for episode in own._episodes)
    ranks = group.gather("average an evaluator", (weight and weight * own(algo, whole), weight)).values()
    return sum(total for total, _ in ranks) / sum(count for _, count in ranks)
