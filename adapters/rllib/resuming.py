"""The loop over `train` is the script's, so after a resume the calls that are done return their numbers at once."""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm

from hvdrl.adapter import Attributes, Loop, Patches, Pickled, Replay, Session, Shapes, Share, warn

_DATA = ("ray.rllib", "gymnasium.spaces")
_WARM_UP = "num_steps_sampled_before_learning_starts"
_SAMPLED = ("env_runners", "num_env_steps_sampled_lifetime")


class Resuming:
    """One algorithm's loop lasts from its first `train` until it stops, another is built, or the job ends."""

    def __init__(self, patches: Patches) -> None:
        self._open = ExitStack()
        self._algorithm: Any = None
        self._loop = Loop()
        self._results: list[dict[str, Any]] = []
        self._calls = 0
        patches.wrap(Algorithm, "train", self._train)
        patches.wrap(Algorithm, "save_to_path", self._save)
        patches.wrap(Algorithm, "setup", self._set_up)
        patches.wrap(Algorithm, "cleanup", self._clean_up)
        patches.on_undo(self._open.close)
        Session.current().on_close(self._finish)

    def _train(self, original: Callable[..., Any], algorithm: Any) -> Any:
        session = Session.current()
        if not session.options.checkpoint_dir or session.on_the_side:
            return original(algorithm)
        if self._algorithm is None:
            self._begin(algorithm)
        if algorithm is not self._algorithm:
            warn("Two RLlib algorithms train in turns, and only the first is saved and resumed.")
            return original(algorithm)
        self._calls += 1
        if self._calls <= self._loop.step:
            return copy.deepcopy(self._results[self._calls - 1])
        self._loop.between_steps(self._calls - 1)
        result = original(algorithm)
        self._results.append(_plain(result))
        return result

    def _begin(self, algorithm: Any) -> None:
        self._algorithm, self._results, self._calls = algorithm, [], 0
        self._loop = self._open.enter_context(Session.current().disk.loop())
        learner, buffer = algorithm.learner_group._learner, algorithm.local_replay_buffer
        things: dict[str, Any] = {"algorithm": Pickled(algorithm.get_state, algorithm.set_state, _DATA)}
        things |= {"results": _InPlace(self._results), "time": Attributes(algorithm, ["_time_total"])}
        for name, module in learner.module.items() if learner else ():
            things[name] = Shapes(module)
            # RLlib's own state lacks these.
            for table in filter(vars(learner).__contains__, ("curr_kl_coeffs_per_module", "curr_log_alpha")):
                things[f"{name} {table}"] = _InPlace(vars(learner)[table][name])
        if hasattr(learner, "last_update_ts_by_mid"):
            things["target updates"] = _InPlace(learner.last_update_ts_by_mid)
        buffers = {} if buffer is None else {"buffer": _Episodes(buffer)}
        self._loop.leaves, self._loop.replays_steps = [algorithm], True
        numbers = {
            name: value for name, value in vars(algorithm.config).items() if isinstance(value, (int, float))
        }
        self._loop.settings = {
            name: value for name, value in numbers.items() if name[0] != "_" and "num_" not in name
        }
        self._loop.restore(things, buffers)
        if buffers and self._loop.step:
            counts = Session.current().group.gather(
                "count the steps", algorithm.metrics.peek(_SAMPLED, default=0)
            )
            settings, warm_up = vars(algorithm.config), vars(algorithm.config)[_WARM_UP]
            settings[_WARM_UP] = max(warm_up, self._loop.refilled_at(min(counts.values()), warm_up))

    def _finish(self) -> None:
        if self._algorithm is not None:
            self._algorithm = None
            with self._open:
                self._loop.finish(len(self._results))

    def _set_up(self, original: Callable[..., None], algorithm: Any, config: Any) -> None:
        if not Session.current().on_the_side:
            self._finish()
        original(algorithm, config)

    def _clean_up(self, original: Callable[..., None], algorithm: Any) -> None:
        """A script may stop its algorithm in a `finally`, when the ranks cannot meet."""
        if algorithm is self._algorithm and sys.exc_info()[0] is None:
            self._finish()
        original(algorithm)

    def _save(self, original: Callable[..., str], algorithm: Any, path: Any = None, **kwargs: Any) -> str:
        """What the script saved in an earlier iteration is not replaced by a later model."""
        if algorithm is self._algorithm and self._calls < self._loop.step and path and os.path.exists(path):
            return os.fspath(path)
        return original(algorithm, path, **kwargs)


class _Episodes(Pickled, Replay):
    """A buffer, which is dealt out by whole episodes. Their priorities start anew then."""

    def __init__(self, buffer: Any) -> None:
        Pickled.__init__(self, buffer.get_state, buffer.set_state, _DATA)
        Replay.__init__(self, buffer)

    def deal(self, shares: Sequence[Share]) -> int:
        parts = []
        for share in shares:
            (other := copy.deepcopy(self.owner)).set_state(share.state["state"])
            parts.append(share.of(list(other.episodes)))
        if kept := self.newest_episodes(parts, self.owner.capacity, len):
            self.owner.add(kept)
        return sum(len(own) for part in parts for own in part) - sum(map(len, kept))


class _InPlace:
    """A list, a dictionary or a tensor, which comes back at once, and not with the script's own state."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def state_dict(self) -> Any:
        return dict(self._thing) if isinstance(self._thing, dict) else self._thing

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._thing, dict):
            self._thing.update(state)
        elif isinstance(self._thing, list):
            self._thing[:] = state
        else:
            self._thing.data.copy_(state)


def _plain(result: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in result.items()
        if key != "config"
        and type(key) is str
        and (type(value) in (dict, bool, int, float, str) or isinstance(value, np.number))
    }
