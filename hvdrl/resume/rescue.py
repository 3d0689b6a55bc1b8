"""For a training whose loop hvdrl cannot resume: keeps its weights and optimizer state when it is cut short."""

import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from hvdrl.base.frames import in_script
from hvdrl.files.scope import untouched
from hvdrl.sync.walk import Roots

_PLAIN = (type(None), bool, int, float, str)


class Rescue:
    """Each rescue is a new file, which `torch.load` opens with its defaults."""

    def __init__(self, folder: Path, find: Callable[[Roots], Mapping[str, Any]], roots: Roots) -> None:
        """`roots` are the script's variables at its first step."""
        self._folder, self._find = folder, find
        self._done = False
        self._known = {path: _weak(thing) for path, thing in find(roots).items()}

    def save(self, error: BaseException | None, steps: int) -> None:
        """Any thread may call this. It never raises, since the job's own error has to be heard."""
        if self._done:
            return
        self._done = True
        path = self._folder / f"rescued-{time.strftime('%Y%m%d-%H%M%S')}-step{steps}.pt"
        try:
            with untouched():
                self._folder.mkdir(parents=True, exist_ok=True)
                torch.save(self._contents(error) | {"steps": steps}, part := path.with_suffix(".part"))
                os.replace(part, path)
            text = (
                f"the weights and optimizer state are in {path}, which torch.load() opens. This is not a resume: a "
                "new launch starts from step 0, unless its loop is over hvdrl.resumable()."
            )
        except Exception as problem:
            text = f"the weights could not be kept in {self._folder} ({problem})."
        print(f"hvdrl: {text}", file=sys.__stderr__, flush=True)

    def _contents(self, error: BaseException | None) -> dict[str, Any]:
        """What the script holds now has the names, since it may have gone on to another model."""
        frames = [
            frame
            for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)
            if in_script(frame)
        ]
        things = dict(self._find([pair for frame in reversed(frames) for pair in frame.f_locals.items()]))
        for path, reference in self._known.items():
            if (thing := reference()) is not None and all(thing is not other for other in things.values()):
                things[path if path not in things else f"earlier {path}"] = thing
        return {
            "modules": {
                k: _plain(v.state_dict()) for k, v in things.items() if isinstance(v, torch.nn.Module)
            },
            "optimizers": {k: _plain(v.state_dict()) for k, v in things.items() if isinstance(v, Optimizer)},
            "tensors": {
                k: _plain(v) for k, v in things.items() if isinstance(v, torch.Tensor) and v.requires_grad
            },
        }


def _weak(thing: Any) -> Callable[[], Any]:
    return weakref.ref(thing) if hasattr(type(thing), "__weakref__") else lambda: None


def _plain(value: Any) -> Any:
    """What only pickle could hold becomes its text."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return torch.as_tensor(value).detach().cpu()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return value if type(value) in (*_PLAIN, torch.Size) else repr(value)
