"""`EvalCallback`: the ranks share the episodes, and every rank's callback acts on all their returns."""

import inspect
from collections.abc import Callable
from itertools import zip_longest
from types import ModuleType
from typing import Any

from stable_baselines3.common import evaluation
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

import hvdrl
from hvdrl.adapter import Patches, Session
from hvdrl.adapters.sb3.steering import Steering


class _Stopped(Exception):
    """Another rank's callback has ended the training since the ranks last met."""


def install(patches: Patches) -> None:
    """So a child callback that raises a curriculum's level, or prunes a trial, does so on all ranks."""
    running: list[Any] = []

    def on_step(original: Callable[..., bool], callback: BaseCallback) -> bool:
        if not isinstance(callback, EvalCallback) or not Session.current().distributed:
            return original(callback)
        running.append(callback)
        try:
            return original(callback)
        except _Stopped:
            return False
        finally:
            running.pop()

    def evaluate_policy(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session = Session.current()
        if not running or not session.distributed:
            return original(*args, **kwargs)
        if Steering.calling and not Steering.calling.agree(go_on=True):
            raise _Stopped
        call, callback = inspect.signature(original).bind(*args, **kwargs), running[-1]
        given = call.arguments
        if given.get("env") is not callback.eval_env or not given.get("return_episode_rewards"):
            return hvdrl.main_only(original)(*args, **kwargs)  # A child callback's own evaluation.

        def play(count: int) -> list[tuple[Any, int, list[Any]]]:
            """Each episode's return and length. The first also carries all the flags of success."""
            given["n_eval_episodes"], callback._is_success_buffer = count, []
            returns, lengths = original(*call.args, **call.kwargs)
            return list(zip_longest(returns, lengths, [callback._is_success_buffer]))

        count = given.get("n_eval_episodes", callback.n_eval_episodes)
        returns, lengths, flags = zip(*session.data.play(callback.eval_env, count, play), strict=True)
        callback._is_success_buffer = [flag for own in flags for flag in own or ()]
        return list(returns), list(lengths)

    def patch(module: ModuleType) -> None:
        patches.wrap_everywhere(module, "evaluate_policy", evaluate_policy)

    if hvdrl.size() == 1:
        return
    patches.wrap(BaseCallback, "on_step", on_step)
    patch(evaluation)
    patches.when_imported("sb3_contrib.common.maskable.evaluation", patch)
