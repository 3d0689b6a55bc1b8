"""The strategy: one device per rank, no wrapped module, and Lightning's collectives through hvdrl."""

import functools
import sys
from collections.abc import Callable, Iterable, Sized
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import hvdrl
from hvdrl.adapter import Patches, Session, user_frames
from hvdrl.adapters.lightning.fitting import agree_on_stopping

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda values: values.sum(0),
    "mean": lambda values: values.sum(0) / len(values),
    "max": lambda values: values.amax(0),
    "min": lambda values: values.amin(0),
    "product": lambda values: values.prod(0),
}


class HvdrlStrategy:
    """Mixed into either package's `ParallelStrategy`."""

    strategy_name = "hvdrl"
    is_distributed = True
    num_nodes = 1
    written_for_ddp = divides_itself = False
    """Whether the script expects each rank to evaluate a share, and whether it has turned Lightning's sampler off."""
    model: Any
    lightning_module: Any
    parallel_devices: list[torch.device]

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": hvdrl.size(), "rank": hvdrl.rank()}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)
        Session.current().model.share(type(self.model).__name__, self.model)

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        if isinstance(dataloader, DataLoader) and not trainer.predicting and not self.repeats_work:
            Session.current().data.divide_loader(dataloader, "training" if trainer.training else "evaluation")
        return dataloader

    @property
    def repeats_work(self) -> bool:
        """Whether every rank is evaluating all of the data, as a script for one device expects."""
        trainer = self.lightning_module and self.lightning_module._trainer
        return bool(trainer and (trainer.evaluating or trainer.sanity_checking) and not self.written_for_ddp)

    def on_validation_end(self) -> None:
        super().on_validation_end()  # type: ignore[misc]
        agree_on_stopping(self.lightning_module.trainer)

    def barrier(self, name: str | None = None) -> None:
        hvdrl.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return hvdrl.gather(obj if hvdrl.rank() == src else None)[src]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower().replace("avg", "mean")
        if name not in _REDUCTIONS:
            raise hvdrl.UnsupportedError(f"reduce_op={reduce_op!r} is not one of {', '.join(_REDUCTIONS)}.")
        return _REDUCTIONS["mean" if name == "sum" and self.repeats_work else name](self.all_gather(tensor))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if sync_grads and tensor.requires_grad:
            return _Gather.apply(tensor)
        return torch.stack(hvdrl.gather(tensor)).to(tensor.device)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Only rank 0's host need have the file."""
        return hvdrl.main_only(super().load_checkpoint)(*args, **kwargs)  # type: ignore[misc]


class AverageFirst:
    """Mixed into `Callback`, so that the later callbacks, the module and its clipping see the mean gradient."""

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        Session.current().model.average_gradients(optimizer)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.stack(hvdrl.gather(tensor)).to(tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return hvdrl.sum(gradient)[hvdrl.rank()]


class _Environment:
    """Mixed into `LightningEnvironment`, in place of those that Lightning would detect for MPI or Slurm."""

    creates_processes_externally = True
    world_size = staticmethod(hvdrl.size)

    def global_rank(self) -> int:
        return hvdrl.rank()

    def local_rank(self) -> int:
        return hvdrl.local_rank()

    def node_rank(self) -> int:
        hosts = Session.current().hosts
        return list(dict.fromkeys(hosts)).index(hosts[hvdrl.rank()])


def install(patches: Patches, pl: ModuleType) -> None:
    """Give every `Trainer` that is built from now on this strategy."""
    patches.replace(pl.utilities.rank_zero_only, "rank", hvdrl.rank())
    patches.wrap(pl.Trainer, "__init__", partial(_build_trainer, pl))


def sync_torchmetrics(patches: Patches, torchmetrics: ModuleType) -> None:
    """Where each rank has a share of the data, a metric has to pool its state when a `Trainer` computes it."""

    def gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
        return [part.to(tensor.device) for part in hvdrl.gather(tensor)]

    def sync(original: Callable[..., None], metric: Any, dist_sync_fn: Any = None, *a: Any, **k: Any) -> None:
        # Both copies of Lightning may be loaded, and then each lays this patch.
        trainers = tuple(
            sys.modules[name].Trainer for name in _PACKAGES if hasattr(sys.modules.get(name), "Trainer")
        )
        owners = (frame.f_locals.get("self") for frame in user_frames())
        trainer = next((owner for owner in owners if isinstance(owner, trainers)), None)
        is_share = (
            not getattr(trainer.strategy, "repeats_work", True) if trainer else Session.current().training
        )
        if dist_sync_fn is None and Session.current().group.size > 1 and is_share:
            dist_sync_fn, k = gather, {**k, "distributed_available": lambda: True}
        original(metric, dist_sync_fn, *a, **k)

    patches.wrap(torchmetrics.Metric, "sync", sync)


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    return type(mixin.__name__, (mixin, base), {})


def _build_trainer(pl: ModuleType, original: Callable[..., None], trainer: Any, /, **given: Any) -> None:
    if not Session.current().distributed:  # Under `main_only`.
        return original(trainer, **given)
    environments = import_module(f"{pl.__name__}.plugins.environments")
    asked, plugins = given.get("strategy", "auto"), given.get("plugins") or []
    plugins = list(plugins) if isinstance(plugins, Iterable) else [plugins]
    _require_supported(
        pl, asked, given.get("sync_batchnorm") or any(isinstance(p, pl.plugins.LayerSync) for p in plugins)
    )
    strategy = _mixed(HvdrlStrategy, pl.strategies.ParallelStrategy)(
        accelerator=getattr(asked, "_accelerator", None),
        cluster_environment=_mixed(_Environment, environments.LightningEnvironment)(),
        checkpoint_io=getattr(asked, "_checkpoint_io", None),
        precision_plugin=getattr(asked, "_precision_plugin", None),
    )
    strategy.written_for_ddp = _asks_for_ddp(pl, asked, given)
    strategy.divides_itself = not given.get("use_distributed_sampler", True)
    hosts = Session.current().hosts
    given |= {
        "strategy": strategy,
        "devices": 1,
        "num_nodes": len(set(hosts)),
        "plugins": [p for p in plugins if not isinstance(p, environments.ClusterEnvironment)],
        "use_distributed_sampler": False,  # It repeats samples to fill the ranks' last batches.
    }
    original(trainer, **given)
    trainer.callbacks.insert(0, _mixed(AverageFirst, pl.Callback)())
    own = strategy.root_device if strategy.root_device.type == "cpu" else torch.device(hvdrl.device())
    # Scripts multiply `num_devices` by `num_nodes`.
    strategy.parallel_devices = [own] * hosts.count(hosts[hvdrl.rank()])


def _asks_for_ddp(pl: ModuleType, strategy: Any, given: dict[str, Any]) -> bool:
    devices = given.get("devices")
    if isinstance(devices, str):
        devices = int(devices) if devices.lstrip("-").isdigit() else devices.strip(",").split(",")
    several = len(devices) > 1 if isinstance(devices, Sized) else devices not in (None, 1)
    named = (
        strategy.lower().startswith("ddp")
        if isinstance(strategy, str)
        else type(strategy) is pl.strategies.DDPStrategy
    )
    return several or named or given.get("num_nodes", 1) > 1


def _require_supported(pl: ModuleType, strategy: Any, sync_batchnorm: bool) -> None:
    if isinstance(strategy, str):
        known = strategy.lower().startswith(("auto", "ddp", "single_device"))
    else:
        known = type(strategy) in (pl.strategies.DDPStrategy, pl.strategies.SingleDeviceStrategy)
    if not known:
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise hvdrl.UnsupportedError(
            f"The strategy {name} cannot be used in an hvdrl job, where each rank holds the whole model and "
            "hvdrl averages the gradients. Use strategy='auto' or 'ddp'."
        )
    if sync_batchnorm:
        raise hvdrl.UnsupportedError(
            "sync_batchnorm=True needs torch.distributed, which an hvdrl job does not start. Turn it off: each "
            "rank then normalises its own batch, and the running statistics are averaged."
        )
