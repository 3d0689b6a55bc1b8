"""Shares a library's evaluation episodes among the ranks."""

from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

from hvdrl.base.messages import log
from hvdrl.comm.group import Group

T = TypeVar("T")

_WHAT = "share an evaluation"


def shared_episodes(
    group: Group,
    env: Any,
    count: int,
    play: Callable[[int], list[T]],
    shares: bool,
    alike: MutableMapping[Any, bool],
) -> list[T]:
    """A collective. `play(n)` gives the results of n episodes, which differ by rank only if they are drawn at random.

    An environment that goes through a list of tasks would give every rank the same few. So if all ranks get the same
    results, rank 0 plays the whole evaluation, and it joins those that are `alike`.
    """
    if group.all(_WHAT, shares and env not in alike):
        own = len(range(group.position, count, len(group.active)))
        parts = list(filter(None, group.gather(_WHAT, play(own) if own else []).values()))
        if len(parts) < 2 or any(
            list(map(_outcome, part)) != list(map(_outcome, parts[0][: len(part)])) for part in parts
        ):
            return [result for part in parts for result in part]
        log.debug("evaluation: all ranks got the same results, so rank 0 plays this environment alone")
        alike[env] = True
    return group.broadcast(_WHAT, play(count) if group.leads else None)


def _outcome(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result
