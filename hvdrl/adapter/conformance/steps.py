"""Shows that ranks which divide a training take the steps of one process.

The ranks train, and their samples, gradients and weights are recorded. One process then trains on those samples, and
takes the recorded weights after each step, so that rounding does not grow. From the first batch on, noise is constant.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from hvdrl.adapter.parts import samples_hooks
from hvdrl.sync.copies import parameters

TOLERANCE = 1e-5
_NORMAL, _UNIFORM = 0.3, 0.6


class Step(NamedTuple):
    """One optimizer's, just after it."""

    gradient: torch.Tensor
    weights: list[torch.Tensor]
    rates: list[float]


class Steps(NamedTuple):
    """What one rank has recorded."""

    batches: list[Any]
    steps: list[Step]


class _ConstantNoise(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name.startswith("dropout"):
            return args[0]
        found = function(*args, **kwargs)
        if name in ("randn", "randn_like", "rand", "rand_like"):
            found.data.fill_(_NORMAL if "randn" in name else _UNIFORM)
        elif name in ("normal", "normal_", "uniform_"):
            given = [*args[name.endswith("_") :], *(own for own in kwargs.values() if isinstance(own, float))]
            low, high = (*given, *(0.0, 1.0)[len(given) :])[:2]
            constant = low + _UNIFORM * (high - low) if name == "uniform_" else low + _NORMAL * high
            found.data.copy_(torch.as_tensor(constant))
        elif name == "multinomial":
            found.copy_(args[0].argmax(-1, keepdim=True))
        return found


@contextmanager
def _watching(on_samples: Any, on_step: Any) -> Iterator[None]:
    with ExitStack() as stack:
        begin = functools.cache(lambda: stack.enter_context(_ConstantNoise()))
        samples_hooks.append(lambda batch: (begin(), on_samples(batch))[1])
        stack.callback(samples_hooks.pop)
        stack.enter_context(register_optimizer_step_post_hook(lambda optimizer, *_: on_step(optimizer)))
        yield


@contextmanager
def recorded() -> Iterator[Steps]:
    """Around a training on one of the ranks."""
    found = Steps([], [])

    def note(batch: Any) -> Any:
        found.batches.append(_joined([batch]))
        return batch

    with _watching(note, lambda optimizer: found.steps.append(_step_of(optimizer))):
        yield found


@contextmanager
def replayed(ranks: Sequence[Steps]) -> Iterator[list[str]]:
    """Around the same training in one process. Afterwards the list has what was not as recorded."""
    findings: list[str] = []
    batches, steps = iter(zip(*(own.batches for own in ranks), strict=False)), iter(ranks[0].steps)
    count = 0

    def replace(own: Any) -> Any:
        parts = next(batches, None)
        whole = own if parts is None else _joined(parts)
        if parts and _rows(whole) != _rows(own):
            findings.append(
                f"the ranks had {_rows(whole)} samples for step {count + 1}, and one process {_rows(own)}"
            )
        return whole

    def compare(optimizer: torch.optim.Optimizer) -> None:
        nonlocal count
        count += 1
        own, theirs = _step_of(optimizer), next(steps, None)
        if theirs is None or own.gradient.shape != theirs.gradient.shape:
            return
        error = ((own.gradient - theirs.gradient).abs().max() / own.gradient.abs().max().clamp_min(1)).item()
        if not error <= TOLERANCE:
            findings.append(f"the gradient of step {count} differs by {error:.1e}")
        if not np.allclose(own.rates, theirs.rates, rtol=TOLERANCE, atol=0):
            findings.append(f"step {count} had the rates {theirs.rates}, and in one process {own.rates}")
        for param, weight in zip(parameters(optimizer), theirs.weights, strict=True):
            param.data.copy_(weight)

    with _watching(replace, compare):
        yield findings
    if count != len(ranks[0].steps):
        findings.insert(0, f"the ranks took {len(ranks[0].steps)} steps, and one process {count}")
    if not ranks[0].batches:
        findings[:] = [
            "the adapter passes no batch through session.work.samples(), so the steps cannot be compared"
        ]


def _step_of(optimizer: torch.optim.Optimizer) -> Step:
    params = parameters(optimizer)
    read = vars(torch._C.TensorBase)["grad"].__get__
    gradients = [torch.zeros_like(p) if read(p) is None else read(p).to_dense() for p in params]
    return Step(
        torch.cat([own.detach().cpu().reshape(-1).double() for own in gradients]),
        [param.detach().to("cpu", copy=True) for param in params],
        [float(group["lr"]) for group in optimizer.param_groups if "lr" in group],
    )


def _joined(parts: Sequence[Any]) -> Any:
    """A copy, in which each array has the rows of all parts."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat([part.detach() for part in parts]) if first.ndim else first.detach().clone()
    if isinstance(first, np.ndarray):
        return np.concatenate(parts) if first.ndim else first.copy()
    if hasattr(first, "batch_size"):
        return torch.cat([part.detach().clone() for part in parts])
    if hasattr(type(first), "cat"):
        return type(first).cat(list(parts))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first)]
        return type(first)(**{name: _joined([getattr(part, name) for part in parts]) for name in names})
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, (tuple, list)) and all(hasattr(item, "shape") or _is_nested(item) for item in first):
        columns = list(map(_joined, zip(*parts, strict=True)))
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    return [item for part in parts for item in part] if isinstance(first, Sequence) else first


def _is_nested(item: Any) -> bool:
    return item is None or isinstance(item, Mapping)


def _rows(batch: Any) -> int:
    while isinstance(batch, (tuple, list, dict)) and batch:
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return len(batch) if hasattr(batch, "__len__") else 0
