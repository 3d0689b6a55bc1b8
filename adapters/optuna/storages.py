"""Studies are made, opened, copied and deleted once, by rank 0."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optuna
from optuna.storages import RDBStorage

from hvdrl.adapter import Patches, Session
from hvdrl.adapters.optuna.mirrors import Mirrors, News, is_shared, on_leader


def install(patches: Patches, mirrors: Mirrors) -> None:
    """Wrap the functions that take a storage."""
    for name in ("create_study", "load_study"):
        patches.wrap_everywhere(optuna.study.study, name, partial(_open, mirrors))
    for name in ("delete_study", "copy_study"):
        patches.wrap_everywhere(optuna.study.study, name, _once)
    patches.wrap(RDBStorage, "__init__", _leader_first)


def _open(
    mirrors: Mirrors, original: Callable[..., optuna.Study], /, *args: Any, **kwargs: Any
) -> optuna.Study:
    if not is_shared():
        return original(*args, **kwargs)
    opened: list[optuna.Study] = []

    def open_study() -> News:
        opened.append(original(*args, **kwargs))
        return mirrors.news(opened[0])

    news = on_leader("open an Optuna study", open_study)
    return opened[0] if opened else mirrors.create(news, kwargs.get("sampler"), kwargs.get("pruner"))


def _once(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = partial(original, *args, **kwargs)
    return on_leader("change an Optuna storage", call) if is_shared() else call()


def _leader_first(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """It creates the database's tables, for which the ranks would race."""
    if not is_shared():
        return original(*args, **kwargs)
    on_leader("open an Optuna storage", partial(original, *args, **kwargs))
    if Session.current().rank:
        original(*args, **kwargs)
