"""Where there is no GPU: CPU tensors that take the GPU's branches, and graphs that replay without Python hooks."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from hvdrl.comm import process_group
from hvdrl.host import cuda

_capturing = {}


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("called a synchronizing operation")
        return function(*args, **(kwargs or {}))


class Tape(NoReading):
    """Records each operation with its tensors, and what those that it wrote to held before."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.namespace != "aten":
            return function(*args, **kwargs)
        for position, argument in enumerate(function._schema.arguments):
            if argument.is_write:
                self.remember(args[position] if position < len(args) else kwargs[argument.name])
        result = super().__torch_dispatch__(function, types, args, kwargs)

        def repeat():
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and not old.is_meta and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(repeat)
        return result

    def remember(self, written):
        self.before += [(tensor, tensor.clone()) for tensor in tree_leaves(written)]


class Graph:
    """As in a CUDA graph, a capture changes nothing, and a replay changes no version counter."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.tape = _capturing[threading.get_ident()] = Tape()
        self.tape.__enter__()

    def capture_end(self):
        _capturing.pop(threading.get_ident()).__exit__(None, None, None)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for tensor, values in reversed(self.tape.before):
                tensor.copy_(values)

    def replay(self):
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for call in self.tape.calls:
                call()


@contextmanager
def capture(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def install(monkeypatch):
    allreduce = process_group._allreduce

    def recorded(group, tensor):
        if tape := _capturing.get(threading.get_ident()):
            tape.calls.append(lambda: allreduce(group, tensor))
        else:
            allreduce(group, tensor)

    connect = process_group.ProcessGroups._connect

    def connect_outside(groups, device):
        assert not _capturing, "NCCL's first sum may deadlock while any thread captures."
        return connect(groups, device)

    monkeypatch.setattr(process_group.ProcessGroups, "_connect", connect_outside)
    monkeypatch.setattr(process_group, "_allreduce", recorded)
    monkeypatch.setattr(cuda, "is_queued", lambda tensor: True)
    monkeypatch.setattr(cuda, "marker", lambda device: lambda: True)
    monkeypatch.setattr(cuda, "is_capturing", lambda device: threading.get_ident() in _capturing)
    monkeypatch.setattr(cuda, "outside_capture", lambda device: _disable_current_modes())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
