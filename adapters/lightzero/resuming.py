"""An entry point's loop lasts from its learner's `before_run` to its `after_run`, and saves before any update."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from ding.worker import BaseLearner

from hvdrl.adapter import Attributes, Loop, Patches, Pickled, Replay, Session, Shapes, Share, user_frames

_DATA = ("lzero.mcts.buffer", "easydict", "gymnasium.spaces", "gym.spaces")
_OF_COLLECTORS = "_total_envstep_count _total_episode_count _total_duration _last_train_iter"
_OF_BUFFERS = (
    "game_segment_buffer game_pos_priorities game_segment_game_pos_look_up num_of_collected_episodes base_idx"
)


class _Games(Pickled, Replay):
    """A buffer, which is dealt out by whole segments, each with the priorities of its steps."""

    def __init__(self, buffer: Any) -> None:
        held = Attributes(buffer, _OF_BUFFERS.split())
        Pickled.__init__(self, held.state_dict, held.load_state_dict, _DATA)
        Replay.__init__(self, buffer)

    def deal(self, shares: Sequence[Share]) -> int:
        buffer, parts, episodes = self.owner, [], 0
        for share in shares:
            state = share.state["state"]
            owners = [number - state["base_idx"] for number, _ in state["game_segment_game_pos_look_up"]]
            segments = state["game_segment_buffer"]
            priorities = np.split(
                state["game_pos_priorities"], np.searchsorted(owners, range(1, len(segments)))
            )
            parts.append(share.of(list(zip(segments, priorities, strict=False))))
            episodes += len(share.of(range(state["num_of_collected_episodes"])))
        kept = self.newest_episodes(parts, buffer.replay_buffer_size, lambda pair: len(pair[1]))
        buffer.game_segment_buffer = [segment for segment, _ in kept]
        buffer.game_pos_priorities = np.concatenate([[], *(own for _, own in kept)])
        buffer.game_segment_game_pos_look_up = [
            (number, step) for number, (_, own) in enumerate(kept) for step in range(len(own))
        ]
        buffer.base_idx, buffer.num_of_collected_episodes = 0, episodes
        return sum(len(own) for part in parts for _, own in part) - len(buffer.game_pos_priorities)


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
        self._loop.settings = {name: value for name, value in policy._cfg.items() if isinstance(value, float)}
        self._loop.restore(things, {"buffer": _Games(buffer)})
        if self._progress["finished"]:  # The loop asks these first, and leaves if the evaluator says so.
            vars(evaluator).update(should_eval=lambda *a, **k: True, eval=lambda *a, **k: (True, {}))

    def _train(self, original: Callable[..., Any], learner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if learner is self._learner:
            self._loop.between_steps(learner.train_iter)
        return original(learner, *args, **kwargs)
