"""A model saves before any rollout, with its environments, its buffer and its callbacks."""

import os
from operator import attrgetter
from typing import Any

import numpy as np
from stable_baselines3.common.logger import CSVOutputFormat, TensorBoardOutputFormat

from hvdrl.adapter import Attributes, Loop, Session, Variables, user_frames
from hvdrl.adapters.sb3 import settings
from hvdrl.adapters.sb3.replay import Transitions

_COUNTERS = (
    "num_timesteps _n_updates _episode_num _n_calls _current_progress_remaining exploration_rate "
    "ep_info_buffer ep_success_buffer"
)
_EVALUATION = (
    "n_calls best_mean_reward last_mean_reward evaluations_results evaluations_timesteps evaluations_length "
    "evaluations_successes"
)


def restore(loop: Loop, model: Any, callbacks: list[Any]) -> bool:
    """Name what the model trains with, and load it, with `learn` on the stack. Returns whether replay came back."""
    modules, tensors = model._get_torch_save_params()
    things = {type(model).__name__: Attributes(model, _COUNTERS.split())}
    things |= {name: part for name in modules + tensors if (part := attrgetter(name)(model)) is not None}
    if normaliser := model.get_vec_normalize_env():
        things |= {
            name: vars(normaliser)[name] for name in ("obs_rms", "ret_rms") if name in vars(normaliser)
        }
    buffer = getattr(model, "replay_buffer", None)
    # Optional, since a script may change its callbacks between launches.
    loop.extras |= {
        f"callback {n}": Attributes(found, _EVALUATION.split()) for n, found in enumerate(callbacks)
    }
    loop.extras |= {"model": model, "learn": Variables(next(user_frames()), ("iteration",))}
    loop.callbacks, loop.settings = callbacks, settings.of_the_job(model)
    is_left = bool(loop.leaves)
    loop.leaves += [
        vars(found)[name] for found in callbacks for name in ("locals", "globals") if name in vars(found)
    ]
    replay = Transitions(buffer)
    has_replay = loop.restore(things, {"replay_buffer": replay} if buffer is not None else {})
    if not loop.step:
        return False
    if is_left or loop.starts_anew(model.env):
        model._last_obs, model._last_episode_starts = model.env.reset(), np.ones(model.env.num_envs, bool)
        model._last_original_obs = normaliser.get_original_obs() if normaliser else None
        if buffer is not None:
            replay.cut()
    model._num_timesteps_at_start = model.num_timesteps  # `time/fps` counts from there.
    for output in model.logger.output_formats:
        if isinstance(output, CSVOutputFormat):
            _take_up_columns(output)
    _follow_writer(model.logger)
    return has_replay


def _follow_writer(logger: Any) -> None:
    """A collective. TensorBoard's has joined the earlier launch's run, so the folder with the next number is empty."""
    own = (each.writer.log_dir for each in logger.output_formats if isinstance(each, TensorBoardOutputFormat))
    folder = Session.current().group.broadcast("find the log's folder", next(own, None))
    if folder and logger.dir != folder:
        if os.path.isdir(logger.dir) and not os.listdir(logger.dir):
            os.rmdir(logger.dir)
        logger.dir = folder


def _take_up_columns(output: CSVOutputFormat) -> None:
    """The checkpoint has put the earlier rows back, under their own header."""
    output.file.seek(0)
    if header := output.file.readline().rstrip("\n"):
        output.keys = header.split(output.separator)
    output.file.seek(0, os.SEEK_END)
