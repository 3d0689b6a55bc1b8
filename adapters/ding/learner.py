"""The learner's checkpoints: DI-engine's own files, from rank 0, as often and as many as the options say."""

import re
import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from ding.worker import BaseLearner
from ding.worker.learner.learner_hook import SaveCkptHook

from hvdrl.adapter import Patches, Schedule, Session


class Learners:
    """Saves each learner on the job's schedule, and keeps its last model in the run."""

    def __init__(self, patches: Patches) -> None:
        self._schedules: weakref.WeakKeyDictionary[Any, Schedule] = weakref.WeakKeyDictionary()
        patches.wrap(BaseLearner, "train", self._train)
        patches.wrap(BaseLearner, "call_hook", _keep_model_at_the_end)
        patches.wrap(SaveCkptHook, "__call__", _save)

    def _train(self, original: Callable[..., Any], learner: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = Session.current()
        session.disk.claim_checkpoint_options()
        session.work.cannot_scale("LightZero or DI-engine")
        session.record.record_as(learner, attrgetter("train_iter"), _save_policy, ".pth.tar")
        every = session.options.checkpoint_every
        if every and learner not in self._schedules:
            self._schedules[learner] = Schedule(every, learner.train_iter)
        result = original(learner, *args, **kwargs)
        schedule, step = self._schedules.get(learner), learner.train_iter
        if schedule and (schedule.due_by_steps(step) or schedule.due_by_time()):
            learner.save_checkpoint(f"iteration_{step}.pth.tar")
            schedule.saved(step)
        return result


def _save_policy(learner: Any, path: str) -> None:
    torch.save(learner.policy.state_dict(), path)


def _save(original: Callable[..., None], hook: Any, learner: Any) -> None:
    session = Session.current()
    if session.rank or learner.last_iter.val % hook._freq:
        return
    original(hook, learner)
    if keep := session.options.keep_last:
        suffix = "" if learner.instance_name == "learner" else f"_{learner.instance_name}"
        files = Path(f"./{learner.exp_name}/ckpt{suffix}").iterdir()
        numbered = [
            (int(m[1]), f) for f in files if (m := re.fullmatch(r"iteration_(\d+)\.pth\.tar", f.name))
        ]
        for _, path in sorted(pair for pair in numbered if pair[0] <= learner.last_iter.val)[:-keep]:
            path.unlink()


def _keep_model_at_the_end(original: Callable[..., None], learner: Any, name: str) -> None:
    if name == "after_run":
        Session.current().model.check()
    original(learner, name)
    if name == "after_run":
        Session.current().record.log_file("model.pth.tar", partial(_save_policy, learner))
