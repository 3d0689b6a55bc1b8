"""Makes optimizers distributed, through torch's step hooks. The optimizer objects stay as they are."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hvdrl.comm import devices
from hvdrl.comm.lockstep import Lockstep
from hvdrl.errors import UnsupportedError, warn
from hvdrl.frames import call_site
from hvdrl.options import Options
from hvdrl.plugins.patches import Patches
from hvdrl.sync import finite, settings
from hvdrl.sync.capture import Capture
from hvdrl.sync.copies import parameters
from hvdrl.sync.discovery import Discovery
from hvdrl.sync.flat import FlatGradients
from hvdrl.sync.graphs import Graphs
from hvdrl.sync.hooks import GradientHooks
from hvdrl.sync.reducer import NEWS, Notes, Reducer
from hvdrl.sync.replicas import Replicas
from hvdrl.sync.tuning import StepTuning, gains_from_foreach
from hvdrl.sync.walk import stack_roots, walk

_EARLY_CHECKS = (10, 100)  # Most faults show at once, and should not have to wait for `check_every`.
_HELD = 64

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Tracked:
    label: str
    ids: list[int]
    gradients: FlatGradients
    foreach: bool
    owner: "weakref.ref[Optimizer]"
    watch: settings.Watch = field(default_factory=settings.Watch)


@dataclass
class Events:
    """What the job wants to hear of. Each is called on all active ranks, so it may use collectives."""

    optimizer_built: Callable[[], None]
    first_step: Callable[[], None]
    checked: Callable[[], None]
    replayed: Callable[[], None]
    is_local: Callable[[Any], bool]
    """Not an event: whether a module holds a rank's own state, and is no part of the model."""


class Engine:
    def __init__(self, lockstep: Lockstep, options: Options, events: Events, automatic: bool) -> None:
        """With `automatic`, every optimizer is distributed; otherwise those passed to `track` by force."""
        self.patches = Patches()
        self.options = options
        self._lockstep = lockstep
        self._events = events
        self._automatic = automatic
        self._tracked: dict[int, Tracked] = {}  # By `id`: a weak dictionary is too slow for every step.
        self._count = 0
        self._warned_of_settings = False
        self._looked_around = False
        self.built_at = 0
        # Optimizers in recent use, which the next two checks must see even if the script has let them go.
        self._held: list[dict[int, Optimizer]] = [{}, {}]
        self._tuning = StepTuning()
        self._discovery = Discovery(self.patches, events.is_local) if automatic else None
        self.replicas = Replicas(lockstep, self._discovery)
        self.reducer = Reducer(lockstep, self.replicas.name)
        GradientHooks(self, self.patches)
        Graphs(self.patches, self.reducer, self._replaying)
        self.patches.wrap(Optimizer, "__init__", self._on_build)
        self.patches.wrap(Optimizer, "add_param_group", self._on_new_group)
        self.patches.on_undo(
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)).remove
        )
        self.patches.on_undo(
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)).remove
        )
        self.patches.on_undo(self._tuning.restore)

    def optimizers(self) -> list[Optimizer]:
        return [found for tracked in list(self._tracked.values()) if (found := tracked.owner()) is not None]

    def track(
        self, optimizer: Optimizer, force: bool = False, late: bool = True, compress: bool = False
    ) -> Tracked | None:
        """Distribute an optimizer, from rank 0's parameters and state. `late` means that gradients exist."""
        key = id(optimizer)
        tracked = self._tracked.get(key)
        if tracked is None and not (force or self._automatic):
            return None
        params = parameters(optimizer)
        ids = list(map(id, params))
        if tracked and tracked.ids == ids:
            if compress and not tracked.gradients.compress:
                tracked.gradients = self.reducer.gradients_of(params, compress)
            return tracked
        _require_supported(optimizer, params)
        if self.reducer.capture:
            raise UnsupportedError(
                f"{call_site()}: hvdrl first meets this optimizer while a CUDA graph is being captured, when it "
                "cannot send rank 0's parameters. Build the optimizer, and take a warm-up step, before the capture."
            )
        label = tracked.label if tracked else f"optimizer {self._count + 1} ({type(optimizer).__name__})"
        sent = self.replicas.admit(f"distribute {label}", {label: optimizer})
        self._count += tracked is None
        compress = (
            compress or self.options.compression == "fp16" or bool(tracked and tracked.gradients.compress)
        )
        gradients = self.reducer.gradients_of(params, compress)
        owner = weakref.ref(optimizer, lambda ref: self._tracked.pop(key, None))
        self._tracked[key] = Tracked(label, ids, gradients, gains_from_foreach(optimizer, params), owner)
        self._looked_around, self.built_at = False, self.reducer.steps
        self._hold(optimizer)
        if late and sent and self._lockstep.leads:
            warn(
                f"hvdrl first saw {label} after its backward pass, and {sent[0]} differed between ranks. All now "
                "have rank 0's values. To have them from the start, pass it to hvdrl.DistributedOptimizer()."
            )
        return self._tracked[key]

    def synchronize(self, optimizer: Optimizer) -> None:
        if tracked := self.track(optimizer):
            self.reducer.average(tracked.gradients, f"synchronize {tracked.label}")

    def trust(self, optimizer: Optimizer) -> None:
        """Take edits made since `synchronize` to be the same on all ranks. Without it, the step averages."""
        tracked = self._tracked.get(id(optimizer))
        if tracked and tracked.gradients.fresh:
            tracked.gradients.seal()

    def admit(self, things: Mapping[str, Any], strict: bool = True) -> None:
        """Make what a walk found part of the job's model. Of bare tensors, only trainable ones are."""
        self.replicas.admit(
            "share a model",
            {
                path: thing
                for path, thing in things.items()
                if not isinstance(thing, Optimizer)
                and not self._events.is_local(thing)
                and (not isinstance(thing, Tensor) or (thing.requires_grad and thing.is_leaf))
            },
            strict,
        )
        own = [path for path, thing in things.items() if isinstance(thing, Optimizer)]
        ranks = list(self._lockstep.gather("share a model", own).values())
        for path in ranks[0]:
            if all(path in paths for paths in ranks):
                self.track(things[path], force=True, late=False)

    def check(self, when: str | None = None) -> None:
        """The replica check."""
        found = self._lockstep.gather("compare the models", self.reducer.device_faults()).values()
        if origins := [origin for own in found for origin in own]:
            raise finite.error(origins)
        self.replicas.check(when or f"after step {self.reducer.steps}")
        self._held = [{}, self._held[0]]
        self._events.checked()

    def close(self) -> None:
        """Wait for the other ranks to finish, and leave all with one model."""
        self._lockstep.finish()
        self.replicas.admit("share a model", {})
        if self._lockstep.uneven_sums:
            self.replicas.take_leaders()
        self.check("at the end of the job")

    def _on_build(
        self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        if self.track(optimizer, late=False):
            self._events.optimizer_built()

    def _on_new_group(
        self, original: Callable[..., None], optimizer: Optimizer, /, *a: Any, **k: Any
    ) -> None:
        original(optimizer, *a, **k)
        if id(optimizer) in self._tracked:
            self.track(optimizer, late=False)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        tracked = self.track(optimizer) if self.patches.active else None
        if tracked is None:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._synchronize(optimizer, tracked)
            self._tuning.apply(optimizer, self.options.lr_factor(self._lockstep.size), tracked.foreach)
            return None

        # An optimizer may read its settings before it calls the closure.
        self._agree_on_settings(optimizer, tracked)
        self._tuning.apply(optimizer, self.options.lr_factor(self._lockstep.size), tracked.foreach)

        @torch.compiler.disable
        def averaged_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            self._synchronize(optimizer, tracked)
            tracked.gradients.fresh = False
            return self.reducer.mean_loss(loss)

        if len(args) > 1:
            return (args[0], averaged_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": averaged_closure}

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tracked = self._tracked.get(id(optimizer)) if self.patches.active else None
        if tracked is None:
            return
        self._tuning.restore()
        tracked.gradients.fresh = False
        if capture := self.reducer.capture:
            capture.optimizers.append(optimizer)
        else:
            self._count_step(optimizer)

    def _count_step(self, optimizer: Optimizer) -> None:
        self._hold(optimizer)
        steps = self.reducer.steps = self.reducer.steps + 1
        if steps % self.options.check_every == 0 or steps - self.built_at in _EARLY_CHECKS:
            self.check()

    @contextmanager
    def _replaying(self, capture: Capture) -> Iterator[None]:
        """What the hooks do around a step, for a CUDA graph that holds sums. The header comes first."""
        for optimizer in capture.optimizers:
            if id(optimizer) not in self._tracked:  # It was captured in an earlier job.
                self.track(optimizer, force=True, late=False)
        what = f"replay {capture.name}, which holds: {capture.sums[0]}"
        flags = Notes.of(False, self._lockstep.confirm(what, (0, 0, self._news()))).flags
        if capture.optimizers:
            self._catch_up(flags)
        self._events.replayed()
        self.reducer.note_replay(capture)
        yield
        self._lockstep.watch_queued(what, capture.wires)
        for optimizer in capture.optimizers:
            self._count_step(optimizer)

    def _hold(self, optimizer: Optimizer) -> None:
        held = self._held[0]
        held[id(optimizer)] = optimizer
        if len(held) > _HELD:
            del held[next(iter(held))]

    def _synchronize(self, optimizer: Optimizer, tracked: Tracked) -> None:
        digest = tracked.watch.digest(optimizer)
        notes = self.reducer.average(tracked.gradients, f"step {tracked.label}", digest, self._news())
        if notes.settings_differ:
            self._agree_on_settings(optimizer, tracked)
        if not self.reducer.capture:
            self._catch_up(notes.flags)
        if getattr(optimizer, "found_inf", None) is None:  # With it, a fused optimizer skips the step itself.
            self.reducer.require_finite(tracked.gradients, notes.summed)

    def _news(self) -> int:
        return NEWS if self._discovery and self._discovery.has_news() else 0

    def _catch_up(self, flags: int) -> None:
        """With what the script has built since the last step. It reads tensors, which a capture cannot."""
        if flags & NEWS:
            self.replicas.admit("share new modules", {})
        if not self._looked_around:
            self._look_around()

    def _look_around(self) -> None:
        """At the first step after a new optimizer, when the script has built all that it trains with."""
        self._looked_around = True
        if self._automatic:
            found = walk(stack_roots())
            self.replicas.learn_names(found, better=True)
            self.replicas.track_normalisers(found)
        self._events.first_step()

    def _agree_on_settings(self, optimizer: Optimizer, tracked: Tracked) -> None:
        differed = settings.adopt_leaders(self._lockstep, optimizer)
        if differed and not self._warned_of_settings and self._lockstep.leads:
            self._warned_of_settings = True
            warn(
                f"The ranks disagree on {tracked.label}'s {', '.join(differed)}; rank {self._lockstep.rank}'s "
                "settings are used. If a scheduler follows a metric, give it hvdrl.mean(metric)."
            )


def _require_supported(optimizer: Optimizer, params: list[Tensor]) -> None:
    if optimizer.defaults.get("differentiable"):
        raise UnsupportedError(
            f"{call_site()}: {type(optimizer).__name__}(differentiable=True) is not supported, because averaging "
            "cuts the graph of the gradients. Write the inner update with torch.autograd.grad or torch.func."
        )
    devices.require_own_gpu({param.device for param in params})
