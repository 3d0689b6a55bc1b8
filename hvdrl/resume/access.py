"""The state of the few compiled or outward-facing objects that hvdrl knows how to read and put back."""

import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hvdrl.data import streams
from hvdrl.resume import kinds


class Access(NamedTuple):
    """`read` gives plain data, which `write` takes."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    always: bool = False
    """Whether it is saved even if the loop has not changed it."""


def _numbers_of(struct: Any) -> dict[str, Any]:
    """One of MuJoCo's structures has its fields as properties, whose arrays are views of the simulator's memory."""
    names = [
        name for name, found in vars(type(struct)).items() if isinstance(found, property) and name[0] != "_"
    ]
    fields = {name: getattr(struct, name) for name in names}
    return {
        name: _numbers_of(value) if type(value).__name__ == "MjOption" else value
        for name, value in fields.items()
        if type(value) is float or type(value).__name__ == "MjOption" or _is_numbers(value)
    }


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size > 0 and value.flags.writeable


def _read_struct(struct: Any) -> dict[str, Any]:
    def copied(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: copied(own) if type(own) is dict else np.array(own) for name, own in fields.items()}

    return copied(_numbers_of(struct))


def _write_struct(struct: Any, state: dict[str, Any]) -> None:
    """The fields whose size follows the contacts are computed anew by each step."""
    for name, own in _numbers_of(struct).items():
        if name not in state:
            continue
        if type(own) is dict:
            _write_struct(getattr(struct, name), state[name])
        elif type(own) is float:
            setattr(struct, name, float(state[name]))
        elif own.shape == state[name].shape:
            own[...] = state[name]


def _write_emulator(ale: Any, state: Any) -> None:
    kind: Any = type(ale.cloneState())
    (saved := kind.__new__(kind)).__setstate__(state)
    ale.restoreState(saved)


def _folder_of(writer: Any) -> str:
    """Its events have to be in their file, which the checkpoint holds."""
    writer.flush()
    return str(vars(writer).get("logdir") or writer.log_dir)


def _go_on_in(writer: Any, folder: str) -> None:
    """A TensorBoard writer whose folder is named from the clock, or counted, joins the earlier launch's run."""
    own = _folder_of(writer)
    if own == folder or "://" in own + folder or not os.path.isdir(folder):
        return
    files = [_event_file(found) for found in (writer.all_writers or {}).values()]
    writer.close()
    for path in filter(None, files):
        os.makedirs(
            os.path.dirname(target := os.path.join(folder, os.path.relpath(path, own))), exist_ok=True
        )
        shutil.move(path, target)
    vars(writer).update({name: folder for name in ("logdir", "log_dir") if name in vars(writer)})


def _event_file(file_writer: Any) -> str | None:
    events = file_writer.event_writer
    return getattr(getattr(events, "_ev_writer", events), "_file_name", None)


_STATE_DICT = Access(lambda thing: thing.state_dict(), lambda thing, state: thing.load_state_dict(state))
_STREAM = Access(
    lambda stream: streams.state(streams.of(stream)),
    lambda stream, state: streams.set_state(streams.of(stream), state),
)
_BY_CLASS = {
    **dict.fromkeys(
        ["mujoco._structs.MjData", "mujoco._structs.MjModel"], Access(_read_struct, _write_struct)
    ),
    "ale_py._ale_py.ALEInterface": Access(
        lambda ale: ale.cloneState(include_rng=True).__getstate__(), _write_emulator
    ),
    "hvdrl.resume.cycle.Cycle": _STATE_DICT,
    **dict.fromkeys(
        ["torch.utils.tensorboard.writer.SummaryWriter", "tensorboardX.writer.SummaryWriter"],
        Access(_folder_of, _go_on_in, always=True),
    ),
}


def of(kind: type) -> Access | None:
    """None for a class that hvdrl has no such way into."""
    if kinds.kind_of(kind) is kinds.Kind.STREAM:
        return None if kind.__name__ == "SystemRandom" else _STREAM
    return next(filter(None, (_BY_CLASS.get(kinds.name_of(base)) for base in kind.__mro__)), None)
