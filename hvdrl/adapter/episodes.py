"""Shares a library's evaluation episodes among the ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.base.messages import log
from hvdrl.comm.group import Group

T = TypeVar("T")

_WHAT = "share an evaluation"
_unshared = WeakIdKeyDictionary()


def shared_episodes(
    group: Group, env: Any, count: int, play: Callable[[int], list[T]], shares: bool
) -> list[T]:
    """A collective. `play(n)` gives the results of n episodes, which differ by rank only if they are drawn at random.

    An environment that goes through a list of tasks would give every rank the same few. So if all ranks get the same
    results, rank 0 plays the whole evaluation, now and from then on.
    """
    if group.all(_WHAT, shares and env not in _unshared):
        own = len(range(group.position, count, len(group.active)))
        parts = list(filter(None, group.gather(_WHAT, play(own) if own else []).values()))
        if len(parts) < 2 or any(
            list(map(_outcome, part)) != list(map(_outcome, parts[0][: len(part)])) for part in parts
        ):
            return [result for part in parts for result in part]
        log.debug("evaluation: all ranks got the same results, so rank 0 plays this environment alone")
        _unshared[env] = True
    return group.broadcast(_WHAT, play(count) if group.leads else None)


def _outcome(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result
