"""An entry point's loop lasts from its learner's `before_run` to its `after_run`, and saves before any update."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ding.worker import BaseLearner

from hvdrl.adapter import Attributes, Loop, Patches, Pickled, Session, Shapes, user_frames

_DATA = ("lzero.mcts.buffer", "easydict", "gymnasium.spaces", "gym.spaces")
_OF_COLLECTORS = "_total_envstep_count _total_episode_count _total_duration _last_train_iter"
_OF_BUFFERS = (
    "game_segment_buffer game_pos_priorities game_segment_game_pos_look_up num_of_collected_episodes base_idx"
)


class Resuming:
    """The policy goes through LightZero's own `state_dict`, and the counters that it lacks are added."""

    def __init__(self, patches: Patches) -> None:
        self._open = ExitStack()
        self._learner: Any = None
        self._loop = Loop()
        self._progress = {"finished": False}
        patches.wrap(BaseLearner, "call_hook", self._call_hook)
        patches.wrap(BaseLearner, "train", self._train)
        patches.on_undo(self._open.close)

    def _call_hook(self, original: Callable[..., None], learner: Any, name: str) -> None:
        if name == "after_run" and learner is self._learner:
            self._progress["finished"], self._learner = True, None
            with self._open:
                self._loop.finish(learner.train_iter)
        original(learner, name)
        if name == "before_run" and Session.current().options.checkpoint_dir:
            parts = next(user_frames()).f_locals
            if hasattr(parts.get("replay_buffer"), "game_segment_buffer"):
                self._begin(
                    learner, *(parts[name] for name in ("policy", "collector", "evaluator", "replay_buffer"))
                )

    def _begin(self, learner: Any, policy: Any, collector: Any, evaluator: Any, buffer: Any) -> None:
        self._open.close()
        self._learner, self._progress = learner, {"finished": False}
        self._loop = self._open.enter_context(Session.current().disk.loop())
        things = {
            "model": Shapes(policy._model),
            "policy": Pickled(learner.policy.state_dict, learner.policy.load_state_dict, _DATA),
            "learner": Attributes(learner.last_iter, ["_val"]),
            "target": Attributes(policy._target_model, ["_update_count"]),
            "collector": Attributes(collector, _OF_COLLECTORS.split()),
            "evaluator": Attributes(evaluator, ["_last_eval_iter", "_max_episode_return"]),
            "progress": self._progress,
        }
        if scheduler := getattr(policy, "lr_scheduler", None):
            things["scheduler"] = scheduler
        games = Attributes(buffer, _OF_BUFFERS.split())
        self._loop.settings = {name: value for name, value in policy._cfg.items() if isinstance(value, float)}
        self._loop.restore(things, {"buffer": Pickled(games.state_dict, games.load_state_dict, _DATA)})
        if self._progress["finished"]:  # The loop asks these first, and leaves if the evaluator says so.
            vars(evaluator).update(should_eval=lambda *a, **k: True, eval=lambda *a, **k: (True, {}))

    def _train(self, original: Callable[..., Any], learner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if learner is self._learner:
            self._loop.between_steps(learner.train_iter)
        return original(learner, *args, **kwargs)
