"""Says what kind of thing an object is to a checkpoint, from its class alone."""

import enum
import functools
import io
import random
import sys
import types
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random._generator import Generator
from numpy.random.mtrand import RandomState

from hvdrl.base.frames import is_installed
from hvdrl.base.objects import is_environment, is_users, module_of

T = TypeVar("T")

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (defaultdict, OrderedDict, dict, list, deque, set, bytearray)
STREAMS = (Generator, RandomState, np.random.BitGenerator, torch._C.Generator, random.Random)

_STANDARD_DATA = (*CONTAINERS, Counter, ChainMap, UserDict, UserList, types.SimpleNamespace)
_TALKERS = (
    "multiprocessing.connection.",
    "socket.",
    "subprocess.",
    "zmq.",
    "grpc.",
    "pybullet",
    "ray.actor.",
)
_OUTWARD = """
    asyncio concurrent logging multiprocessing queue threading
    _pytest aim clearml comet_ml IPython ipykernel ipywidgets loguru mlflow neptune optuna rich structlog tqdm wandb
    tensorboard tensorboardX torch.utils.tensorboard h5py sqlalchemy horovod mpi4py psutil
    cv2 glfw imageio matplotlib moviepy OpenGL pygame pyglet mujoco.renderer mujoco.rendering mujoco._render
    gymnasium.envs.mujoco.mujoco_rendering
    torch._dynamo torch._inductor torch.autograd torch.cuda.graphs torch.cuda.streams torch.distributed
    torch.profiler torch.utils.hooks
"""
_HANDLES = _TALKERS + tuple(f"{name}." for name in _OUTWARD.split())
_HANDLE_METHODS = ("close", "flush", "release", "__exit__")
_HEAP_TYPE = 1 << 9


class Kind(enum.Enum):
    """How its state is found."""

    PLAIN = "has none"
    TUPLE = "has none, and holds other things"
    FIXED = "likewise, and cannot be copied, as a function"
    HANDLE = "stands for something outside the process, which a new launch opens anew"
    OBJECT = "in attributes and items"
    ARRAY = "in memory"
    TENSOR = "likewise"
    STREAM = "a random generator's"
    GENERATOR = "in a frame that cannot be saved"
    OPAQUE = "in compiled code, which may give it to pickle"


def by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers its answers, since a script may hold millions of objects."""
    return functools.lru_cache(maxsize=4096)(function)


def name_of(kind: Any) -> str:
    """With its module."""
    return f"{module_of(kind)}.{kind.__qualname__}"


@by_class
def kind_of(kind: type) -> Kind:
    """Of a class's instances."""
    if kind in PLAIN or issubclass(kind, (np.generic, enum.Enum, torch.dtype, torch.device, np.dtype, str)):
        return Kind.PLAIN
    for bases, found in (
        ((tuple, frozenset), Kind.TUPLE),
        ((np.ndarray,), Kind.ARRAY),
        ((torch.Tensor,), Kind.TENSOR),
        (STREAMS, Kind.STREAM),
        ((types.GeneratorType,), Kind.GENERATOR),
        ((type, types.CellType, torch.nn.Module, torch.optim.Optimizer), Kind.OBJECT),
        ((types.FunctionType, types.MethodType, types.ModuleType, functools.partial), Kind.FIXED),
        ((io.IOBase,), Kind.HANDLE),
    ):
        if any(base in kind.__mro__ for base in bases):
            return found
    if not hasattr(kind, "__module__") or kind.__name__ == "SwigPyObject":
        return Kind.OPAQUE
    package = module_of(kind).partition(".")[0]
    if package == "hvdrl" or any(f"{name_of(base)}.".startswith(_HANDLES) for base in kind.__mro__):
        return Kind.HANDLE
    if _is_standard(kind) and not _is_standard_data(kind):
        return Kind.OPAQUE if "__next__" in vars(kind) and not _closes(kind) else Kind.HANDLE
    if container_of(kind) and package != "pandas":
        return Kind.OBJECT
    return Kind.HANDLE if (_closes(kind) and not is_environment(kind)) or _is_function(kind) else Kind.OPAQUE


@by_class
def container_of(kind: type) -> Any:
    """The built-in class whose instances hold all that this one's do. None if compiled code keeps more."""
    compiled = next(base for base in kind.__mro__ if base.__flags__ & _HEAP_TYPE == 0 or _has_own_new(base))
    return compiled if compiled in (object, types.SimpleNamespace, *CONTAINERS) else None


def is_data_class(kind: type) -> bool:
    """Whether a checkpoint may make an instance, and set its attributes, with no code of the class running."""
    if kind_of(kind) is not Kind.OBJECT or not container_of(kind):
        return False
    acts = hasattr(kind, "__del__") or ("__call__" in dir(kind) and not issubclass(kind, torch.nn.Module))
    return is_scripts(kind) or not acts


@by_class
def is_scripts(kind: type) -> bool:
    """Whether the class is of the user's own Python code."""
    package = module_of(kind).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return is_users(kind) and package != "hvdrl" and not is_installed(file) and bool(container_of(kind))


def is_builtin(kind: type) -> bool:
    """Whether it is one of Python's own containers, which belongs to whatever holds it."""
    return _is_standard(kind) and not issubclass(kind, Iterator)


def talks(kind: type) -> bool:
    """Whether it leads to another process, which may have state of its own."""
    return any(name_of(base).startswith(_TALKERS) for base in kind.__mro__)


def is_simulation(thing: object) -> bool:
    """An agent may have a `reset` and a `step` too."""
    return is_environment(type(thing)) and any(
        hasattr(thing, name) for name in ("action_space", "action_spec")
    )


def _is_standard(kind: type) -> bool:
    return module_of(kind).partition(".")[0] in sys.stdlib_module_names


def _is_standard_data(kind: type) -> bool:
    return kind in _STANDARD_DATA or name_of(kind) == "argparse.Namespace"


def _has_own_new(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _closes(kind: type) -> bool:
    return any(hasattr(kind, name) for name in _HANDLE_METHODS)


def _is_function(kind: type) -> bool:
    """Compiled functions, and torch's own compiled objects, such as a graph."""
    return "__call__" in dir(kind) or module_of(kind) in ("torch", "torch._C")
