"""`EvalCallback`: rank 0 plays the episodes, and every rank's callback acts on their returns."""

from collections.abc import Callable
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
        callback = running[-1]

        def evaluate() -> tuple[Any, list[Any]]:
            return original(*args, **kwargs), callback._is_success_buffer

        result, callback._is_success_buffer = hvdrl.main_only(evaluate)()
        return result

    def patch(module: ModuleType) -> None:
        patches.wrap_everywhere(module, "evaluate_policy", evaluate_policy)

    if hvdrl.size() == 1:
        return
    patches.wrap(BaseCallback, "on_step", on_step)
    patch(evaluation)
    patches.when_imported("sb3_contrib.common.maskable.evaluation", patch)
