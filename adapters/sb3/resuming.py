"""What a checkpoint holds of a model. The environments start anew, since a simulator cannot be saved."""

import os
from operator import attrgetter
from typing import Any

import numpy as np
from stable_baselines3.common.logger import CSVOutputFormat

from hvdrl.adapter import Attributes, Loop

_COUNTERS = (
    "num_timesteps _n_updates _episode_num _n_calls _current_progress_remaining exploration_rate "
    "ep_info_buffer ep_success_buffer"
)
_EVALUATION = (
    "n_calls best_mean_reward last_mean_reward evaluations_results evaluations_timesteps evaluations_length "
    "evaluations_successes"
)


def restore(loop: Loop, model: Any, callbacks: list[Any]) -> None:
    """Name what the model trains with, and load it."""
    modules, tensors = model._get_torch_save_params()
    things = {type(model).__name__: Attributes(model, _COUNTERS.split())}
    things |= {name: part for name in modules + tensors if (part := attrgetter(name)(model)) is not None}
    if normaliser := model.get_vec_normalize_env():
        things |= {
            name: vars(normaliser)[name] for name in ("obs_rms", "ret_rms") if name in vars(normaliser)
        }
    buffer = getattr(model, "replay_buffer", None)
    # Optional, since a script may change its callbacks between launches.
    loop.extras = {
        f"callback {n}": Attributes(found, _EVALUATION.split()) for n, found in enumerate(callbacks)
    }
    loop.callbacks = callbacks
    loop.restore(things, {"replay_buffer": _Buffer(buffer)} if buffer is not None else {})
    if loop.step:
        model._num_timesteps_at_start = model.num_timesteps  # `time/fps` counts from there.
        for output in model.logger.output_formats:
            if isinstance(output, CSVOutputFormat):
                _take_up_columns(output)


def _take_up_columns(output: CSVOutputFormat) -> None:
    """The checkpoint has put the earlier rows back, under their own header."""
    output.file.seek(0)
    if header := output.file.readline().rstrip("\n"):
        output.keys = header.split(output.separator)
    output.file.seek(0, os.SEEK_END)


class _Buffer(Attributes):
    def __init__(self, buffer: Any) -> None:
        arrays = [name for name, value in vars(buffer).items() if isinstance(value, (np.ndarray, dict))]
        super().__init__(buffer, ["pos", "full", *(name for name in arrays if name != "obs_shape")])

    def load_state_dict(self, state: Any) -> None:
        """The episodes that were under way end here, so that nothing is drawn across the gap."""
        super().load_state_dict(state)
        buffer: Any = self.owner
        buffer.buffer_size = len(buffer.rewards)  # Under `sooner` it is a rank's share.
        if hasattr(buffer, "truncate_last_trajectory"):
            buffer.truncate_last_trajectory()
        elif getattr(buffer, "n_steps", 1) > 1:
            under_way = buffer.dones[buffer.pos - 1] == 0
            buffer.dones[buffer.pos - 1, under_way] = buffer.timeouts[buffer.pos - 1, under_way] = 1
