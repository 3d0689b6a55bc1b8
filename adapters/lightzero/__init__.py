"""LightZero's MuZero family. DI-engine's adapter does the folder, the learner and the seeds."""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hvdrl.adapter import Adapter, Patches, Session, user_frames


class LightZeroAdapter(Adapter):
    """The entry point for LightZero."""

    requires = "LightZero>=0.2,<0.3"

    def install(self, patches: Patches) -> None:
        self._patches = patches
        self._fewest: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        patches.when_imported("lzero.worker", self._patch_workers)
        patches.when_imported("lzero.mcts.buffer.game_buffer", self._patch_buffer)
        patches.when_imported(
            "lzero.entry.utils",
            lambda utils: patches.wrap_everywhere(utils, "calculate_update_per_collect", _mean_updates),
        )

    def _patch_workers(self, module: ModuleType) -> None:
        from hvdrl.adapters.ding import workers
        from hvdrl.adapters.lightzero.resuming import Resuming

        Resuming(self._patches)
        for collector in (module.MuZeroCollector, module.MuZeroSegmentCollector):
            self._patches.wrap(collector, "collect", workers.collect)
        self._patches.wrap(module.MuZeroEvaluator, "eval", workers.evaluate_on_main)

    def _patch_buffer(self, module: ModuleType) -> None:
        self._patches.wrap(module.GameBuffer, "remove_oldest_data_to_fit", self._compare_sizes)
        self._patches.wrap(module.GameBuffer, "get_num_of_transitions", self._count)
        self._patches.wrap(module.GameBuffer, "_sample_orig_data", _count_samples)

    def _compare_sizes(self, original: Callable[..., None], buffer: Any) -> None:
        """Every entry point calls this after it has pushed what it collected."""
        original(buffer)
        own = len(buffer.game_segment_game_pos_look_up)
        self._fewest[buffer] = min(Session.current().group.gather("fill the buffers", own).values())

    def _count(self, original: Callable[..., int], buffer: Any) -> int:
        """The loop updates once this passes the batch size, so it hears that of the emptiest rank."""
        own = original(buffer)
        return own if next(user_frames()).f_locals.get("self") is buffer else self._fewest.get(buffer, own)


def _count_samples(original: Callable[..., Any], buffer: Any, batch_size: int) -> Any:
    session = Session.current()
    session.work.whole_batch(batch_size, "LightZero")
    session.record.count_samples(batch_size)
    return original(buffer, batch_size)


def _mean_updates(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    counts = Session.current().group.gather("count the updates", original(*args, **kwargs)).values()
    return round(sum(counts) / len(counts))
