"""Who can write to a gradient behind the back of its version counter, through `.data` or NumPy.

That takes a reference to the gradient. So it is enough to know whether the script holds one, and when it asks for one.
"""

import sys
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor

gradient_of: Callable[[Tensor], Any] = torch._C.TensorBase.grad.__get__  # type: ignore[union-attr]
"""`param.grad`, without counting as a touch."""
data_of: Callable[[Tensor], Tensor] = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
"""`tensor.data`, without counting as the script's write."""
set_gradient: Callable[[Tensor, Any], None] = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]


class Touches:
    """Tells its watchers when the script reads or sets the `.grad` of one of their parameters."""

    def __init__(self) -> None:
        self.watchers: dict[Callable[[], None], Set[int]] = {}
        """Each is called once, just before a touch of a parameter whose `id` it lists."""
        self.unseen: set[int] = set()
        """The parameters, by `id`, whose gradients nothing has used since the latest backward pass."""
        self.watch_plain: Callable[[], None] = lambda: None
        """From then on, tensors that are no `Parameter` report their touches too."""

    def watch(self, callback: Callable[[], None], ids: Set[int]) -> None:
        self.watchers[callback] = ids

    def unwatch(self, callback: Callable[[], None]) -> None:
        self.watchers.pop(callback, None)

    def note(self, param: Tensor) -> None:
        for callback, ids in list(self.watchers.items()):
            if id(param) in ids and self.watchers.pop(callback, None) is not None:
                callback()


def is_watchable(param: Tensor) -> bool:
    """Whether it reports its touches from the start of the job."""
    return issubclass(type(param), torch.nn.Parameter)


def views_of(tensor: Tensor) -> int:
    """Grows by one with each tensor or array that shares its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def is_referenced(param: Tensor) -> bool:
    """Whether Python or C++ holds the very tensor that is its gradient."""
    return _references(param) != _UNHELD[0]


def is_held(param: Tensor) -> bool:
    """Whether anything else can reach the memory of its gradient."""
    if is_referenced(param):
        return True
    grad = gradient_of(param)
    if grad.is_sparse or grad.requires_grad or views_of(grad) != _UNHELD[1]:
        return True
    storage = grad.untyped_storage()
    return not storage.resizable() or (grad.is_cpu and storage.is_shared())  # NumPy's, or another process's.


def _references(param: Tensor) -> tuple[int, int]:
    grad = gradient_of(param)
    return sys.getrefcount(grad), grad._use_count()


def _count_unheld() -> tuple[tuple[int, int], int]:
    with torch.inference_mode(False):
        param = torch.zeros(1, device="cpu")
        param.grad = torch.zeros(1, device="cpu")
    return _references(param), views_of(gradient_of(param))


_UNHELD = _count_unheld()
