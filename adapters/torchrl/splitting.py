"""`batch="split"`: each rank collects its share of the frames, and gets its share of what a buffer samples.

The script counts frames by the batches that it is given, so each is joined from all ranks' shares. Every rank's buffer
then holds all frames.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

import hvdrl
from hvdrl.adapter import Patches, Session

_divided: weakref.WeakSet[Any] = weakref.WeakSet()
_inside = threading.local()  # One buffer's `sample` calls its base's.


def install_buffers(patches: Patches, module: ModuleType) -> None:
    """A sampler draws the whole batch on rank 0, and each rank reads its part."""
    patches.wrap(module.ReplayBuffer, "sample", _sample)
    patches.wrap(module.TensorDictReplayBuffer, "sample", _sample)


def install_ppo(patches: Patches, module: ModuleType) -> None:
    """Its advantages are normalised over the whole batch."""
    patches.wrap(module, "_standardize", _standardize)


def install_td3_bc(patches: Patches, module: ModuleType) -> None:
    """Its actor's loss is scaled by the whole batch's mean value."""
    patches.wrap(module.TD3BCLoss, "actor_loss", Session.current().work.joined)


def build_collector(original: Callable[..., None], collector: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """One that fills a buffer itself, or does not keep the ranks in step, cannot be divided."""
    session, whole = Session.current(), kwargs.get("frames_per_batch")
    if not session.work.splits:
        return original(collector, *args, **kwargs)
    is_plain = kwargs.get("replay_buffer") is None and not (
        kwargs.get("split_trajs") or kwargs.get("postproc")
    )
    if not isinstance(whole, int) or not is_plain or "Async" in type(collector).__name__:
        reason = "unless it is synchronous, and has no replay_buffer, postproc or split_trajs"
        session.work.whole_batch(0, f"a {type(collector).__name__}", reason)
    assert isinstance(whole, int)
    original(collector, *args, **kwargs | {"frames_per_batch": max(session.work.share(whole), 1)})
    envs = getattr(collector, "n_env", None) or collector.num_workers
    if whole % (envs * hvdrl.size()):
        collector.shutdown()
        reason = f"whose frames_per_batch={whole} is no multiple of {hvdrl.size()} ranks times {envs} environment(s)"
        session.work.whole_batch(0, f"a {type(collector).__name__}", reason)
    if hasattr(collector, "n_env"):  # Its length follows from this, and its work does not.
        collector.requested_frames_per_batch = whole
    _divided.add(collector)
    return session.record.note("split", f"each rank collects its share of {whole} frames")


def whole_batch(collector: Any, own: Any) -> Any:
    """A collective. The ranks' frames, one after another in time. A trajectory that breaks off there is truncated."""
    if collector not in _divided:
        return own
    group, sent = Session.current().group, own.to("cpu").clone()
    for key in [("next", "truncated"), ("next", "done")] * (group.rank < group.size - 1):
        if (flags := sent.get(key, None)) is not None:
            flags[(slice(None),) * (sent.ndim - 1) + (-1,)] = True
    if (numbers := sent.get(("collector", "traj_ids"), None)) is not None:
        numbers.mul_(group.size).add_(group.rank)
    collector._frames += own.numel() * (group.size - 1)
    whole = torch.cat(list(group.gather("join the frames", sent).values()), sent.ndim - 1)
    return whole if own.device is None else whole.to(own.device)


def _sample(original: Callable[..., Any], buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = Session.current()
    if getattr(_inside, "active", False):
        return original(buffer, *args, **kwargs)
    patches, _inside.active = Patches(), True
    try:
        if session.work.splits:
            if "Slice" in type(buffer.sampler).__name__ or buffer._prefetch:
                session.work.whole_batch(0, "a replay buffer", "that samples slices or prefetches")
            patches.replace(buffer.sampler, "sample", partial(_own_rows, buffer.sampler.sample))
        found = original(buffer, *args, **kwargs)
    finally:
        _inside.active = False
        patches.undo()
    return found if isinstance(found, tuple) else session.work.samples(found)


def _own_rows(sample: Callable[..., Any], storage: Any, size: int) -> tuple[Any, dict[str, Any]]:
    """Where the ranks' buffers differ in length, each keeps to the rows that it has drawn itself."""
    session, own = Session.current(), sample(storage, size)
    ranks: dict[int, Any] = session.group.gather(
        "draw a batch", (len(storage), own if session.group.leads else None)
    )
    index, info = (
        ranks[session.group.leader][1] if len({length for length, _ in ranks.values()}) == 1 else own
    )
    whole = len(index[0] if isinstance(index, tuple) else index)
    count = session.work.batch_size(whole)
    start = min(session.work.part(whole).start, whole - count)

    def cut(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        return value[start : start + count] if getattr(value, "shape", ())[:1] == (whole,) else value

    return cut(index), {name: cut(value) for name, value in info.items()}


def _standardize(original: Callable[..., Any], x: torch.Tensor, excluded: Any = (), *a: Any, **k: Any) -> Any:
    session = Session.current()
    if not session.work.splits:
        return original(x, excluded, *a, **k)
    if excluded:
        session.work.whole_batch(0, "a PPO loss", "that has normalize_advantage_exclude_dims")
    return session.work.joined(lambda: (x - x.mean()) / x.std().clamp_min(torch.finfo(x.dtype).resolution))
