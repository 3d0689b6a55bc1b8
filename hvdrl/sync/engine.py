"""Makes optimizers distributed. The optimizer objects stay as they are."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from hvdrl.base.frames import call_site
from hvdrl.base.messages import log, warn
from hvdrl.base.state import JobState
from hvdrl.comm.lockstep import Lockstep
from hvdrl.errors import UnsupportedError
from hvdrl.host import devices
from hvdrl.sync import finite, local, settings
from hvdrl.sync.capture import Capture
from hvdrl.sync.clipping import Clipping
from hvdrl.sync.copies import parameters
from hvdrl.sync.discovery import Discovery
from hvdrl.sync.edits import Edits
from hvdrl.sync.noise import Noise
from hvdrl.sync.reducer import NEWS, Notes, Reducer
from hvdrl.sync.replicas import Replicas
from hvdrl.sync.reviews import Reviews
from hvdrl.sync.sameness import Sameness
from hvdrl.sync.statistics import Statistics
from hvdrl.sync.tracked import Tracked
from hvdrl.sync.tuning import StepTuning, gains_from_foreach
from hvdrl.sync.walk import stack_roots, trainable, visit

_EARLY_CHECKS = (10, 100)  # Most faults show at once, and should not have to wait for `check_every`.
_HELD = 64

Closure = Callable[..., Any]


class Listener(Protocol):
    """What the job wants to hear of. Each is called on all active ranks, so it may use collectives."""

    def building(self) -> None:
        """Before a new optimizer is compared with the other ranks'."""

    def built(self, optimizer: Optimizer) -> None: ...
    def stepping(self, optimizer: Optimizer, captured: bool) -> float:
        """Returns what its learning rate is multiplied by. It, and the next, must use no collective."""

    def stepped(self, optimizer: Optimizer) -> None: ...
    def first_step(self, things: Mapping[str, Any]) -> None:
        """After each new optimizer. It gets all that the running code can reach, by path."""

    def checked(self) -> None: ...


class Engine:
    """Tracks the job's optimizers, and has each step wait for the mean of the ranks' gradients."""

    def __init__(
        self,
        lockstep: Lockstep,
        state: JobState,
        listener: Listener,
        discovery: Discovery | None,
        statistics: Statistics,
        sameness: Sameness,
    ) -> None:
        """With a `discovery`, every optimizer is distributed; otherwise those passed to `track` by force."""
        self._state = state
        self._lockstep = lockstep
        self._listener = listener
        self._automatic = discovery is not None
        self._tracked: dict[int, Tracked] = {}  # By `id`: a weak dictionary is too slow for every step.
        self._count = 0
        self._warned_of_settings = False
        self._looked_around = False
        self._checked_at = self.checks = 0
        self.newest_optimizer_step = 0
        """The step at which the newest optimizer was built. The early checks count from it."""
        # Optimizers in recent use, which the next two checks must see even if the script has let them go.
        self._held: list[dict[int, Optimizer]] = [{}, {}]
        self.has_gradients = False
        """Whether the script has taken a backward pass."""
        self.tuning = StepTuning()
        self.discovery = discovery
        self.replicas = Replicas(lockstep, self.discovery, statistics)
        self.noise = Noise(lockstep, self.replicas.names)
        self.reviews = Reviews(lockstep, state, self.replicas, self._automatic)
        self.reducer = Reducer(lockstep, state, self.replicas.name, sameness.note, self.noise, self.reviews)
        self.edits = Edits(lockstep, state, self.reducer)
        self._sameness = sameness
        self.clipping = Clipping(self.reducer, self.optimizers, self.track)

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
        if self._trains_alone(optimizer):
            return None
        _require_supported(optimizer, params)
        if self.reducer.capture:
            raise UnsupportedError(
                f"{call_site()}: hvdrl first meets this optimizer while a CUDA graph is being captured, when it "
                "cannot send rank 0's parameters. Build the optimizer, and take a warm-up step, before the capture."
            )
        label = tracked.label if tracked else f"optimizer {self._count + 1} ({type(optimizer).__name__})"
        sent = self.replicas.admit(f"distribute {label}", {label: optimizer})
        self._count += tracked is None
        log.debug(
            "optimizer: found %s, with %d tensors; rank 0 sent %d that differed",
            label,
            len(params),
            len(sent),
        )
        compress = (
            compress
            or self._state.options.compression == "fp16"
            or bool(tracked and tracked.gradients.compress)
        )
        gradients = self.reducer.gradients_of(params, compress)
        owner = weakref.ref(optimizer, lambda ref: self._tracked.pop(key, None))
        self._tracked[key] = Tracked(label, ids, gradients, gains_from_foreach(optimizer, params), owner)
        self._looked_around, self.newest_optimizer_step = False, self._state.steps
        self.reviews.restart()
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
            tracked.gradients.guard()

    def release_local(self) -> None:
        """Stop averaging for the optimizers whose parameters the script has just declared local."""
        for optimizer in filter(self._trains_alone, self.optimizers()):
            self.reducer.forget(self._tracked.pop(id(optimizer)).gradients)
        self.reviews.hold_back()

    def meet(self, what: str, patient: bool) -> None:
        """A collective. A `patient` rank stands by for those that still train, and then all take their model."""
        if not self._lockstep.meet(what, patient):
            return
        self._take_furthest()
        own = (
            self._state.steps,
            self.newest_optimizer_step,
            self._count,
            self.replicas.rounds,
            self.reducer.count,
        )
        most = map(max, zip(*self._lockstep.gather("count the steps", own).values(), strict=True))
        (
            self._state.steps,
            self.newest_optimizer_step,
            self._count,
            self.replicas.rounds,
            self.reducer.count,
        ) = most
        self.reviews.restart()
        self._looked_around = False

    def settle(self) -> None:
        """A collective, at the end of a training. It is a replica check, unless there has just been one."""
        if self._lockstep.any("end a training", self._checked_at != self._state.steps):
            self.check("at the end of a training")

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
                and not (self.discovery and self.discovery.is_local(thing))
                and (not isinstance(thing, Tensor) or (thing.requires_grad and thing.is_leaf))
            },
            strict,
        )
        own = [path for path, thing in things.items() if isinstance(thing, Optimizer)]
        ranks = list(self._lockstep.gather("share a model", own).values())
        for path in ranks[0]:
            if all(path in paths for paths in ranks):
                self.track(things[path], force=True, late=False)

    def check(self, when: str | None = None, ending: bool = False) -> None:
        """The replica check."""
        found = self._lockstep.gather("compare the models", self.reducer.device_faults()).values()
        if origins := [origin for own in found for origin in own]:
            raise finite.error(origins)
        when = when or f"after step {self._state.steps}"
        self.reducer.early.review(ending)
        self.reviews.at_check(ending)
        self.replicas.check(when, set() if ending else self.reviews.untrained.changing(), ending)
        log.debug("check: the ranks hold one model %s", when)
        self._held, self._checked_at = [{}, self._held[0]], self._state.steps
        self.checks += 1
        self._listener.checked()

    def close(self) -> None:
        """Wait for the other ranks to finish, and leave all with one model."""
        self._lockstep.finish()
        self.replicas.admit("share a model", {})
        if (source := self._take_furthest()) and self._lockstep.leads:
            warn(
                f"Rank {source} trained on after rank 0 had finished. All ranks hold its model now, but a file "
                "that rank 0 saved before the end of the job lacks those steps. Put the loop inside "
                "`with hvdrl.training():`, and save after that block."
            )
        self.check("at the end of the job", ending=True)

    def note_loss(self, loss: Any) -> None:
        self.has_gradients = True
        self._sameness.note_loss(loss)
        self.reviews.note_loss(loss)

    def note_built(self, optimizer: Optimizer) -> None:
        if self._automatic and not self._trains_alone(optimizer):
            if not self.reducer.capture:
                self._listener.building()
            self.track(optimizer, late=False)
            self._listener.built(optimizer)

    def note_new_group(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._tracked:
            self.track(optimizer, late=False)

    def before_step(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """Average the gradients. If a closure is yet to compute them, return the one to use in its place."""
        tracked = self.track(optimizer)
        if tracked is None:
            return None
        lr_factor = self._listener.stepping(optimizer, self.reducer.capture is not None)
        if closure is None:
            self._synchronize(optimizer, tracked)
        else:  # An optimizer may read its settings before it calls the closure.
            self._agree_on_settings(optimizer, tracked)
        fuse = (self._state.options.sooner or self._state.options.splits) and closure is None
        self.tuning.apply(optimizer, lr_factor, tracked.foreach, fuse)
        if closure is None:
            return None

        def averaged_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._synchronize(optimizer, tracked)
            tracked.gradients.fresh = False
            return self.reducer.mean_loss(loss)

        return averaged_closure

    def after_step(self, optimizer: Optimizer) -> None:
        tracked = self._tracked.get(id(optimizer))
        if tracked is None:
            return
        self.tuning.restore()
        tracked.gradients.fresh = False
        self.reviews.writes.stepped(tracked.gradients.params())
        if capture := self.reducer.capture:
            capture.optimizers.append(optimizer)
        else:
            self._count_step(optimizer)

    def _count_step(self, optimizer: Optimizer) -> None:
        self._hold(optimizer)
        self._listener.stepped(optimizer)
        self._state.count_step(optimizer)
        steps = self._state.steps
        if (
            steps % self._state.options.check_every == 0
            or steps - self.newest_optimizer_step in _EARLY_CHECKS
        ):
            self.check()

    @contextmanager
    def replaying(self, capture: Capture) -> Iterator[None]:
        """What the hooks do around a step, for a CUDA graph that holds sums. The header comes first."""
        for optimizer in capture.optimizers:
            if id(optimizer) not in self._tracked:  # It was captured in an earlier job.
                self.track(optimizer, force=True, late=False)
            self._listener.stepping(optimizer, False)
        what = f"replay {capture.name}, which holds: {capture.sums[0]}"
        flags = Notes.of(False, self._lockstep.exchange_notes(what, (0, 0, self._news()))).flags
        if capture.optimizers:
            self.reviews.carry()
            self._catch_up(flags)
        self._state.note("graphs", "captured steps sum through torch.distributed, inside the graph")
        self.reducer.note_replay(capture)
        yield
        self._lockstep.watch_queued(what, capture.wires)
        for optimizer in capture.optimizers:
            self._count_step(optimizer)

    def _trains_alone(self, optimizer: Optimizer) -> bool:
        if alone := local.trains_alone(optimizer):
            self._state.note("local", f"each rank trains its own model with one {type(optimizer).__name__}")
        return alone

    def _take_furthest(self) -> int:
        """After uneven loops, all take the model of the rank that took most steps. Returns that rank."""
        lockstep = self._lockstep
        ranks = lockstep.gather("count the steps", (self._state.steps, lockstep.uneven_sums))
        source = max(ranks, key=lambda rank: ranks[rank][0])
        if uneven := any(sums for _, sums in ranks.values()):
            with lockstep.led_by(source):
                self.reviews.take_leaders()
            if extra := ranks[source][0] - min(steps for steps, _ in ranks.values()):
                done = f"{extra} step{'s were' if extra > 1 else ' was'} taken after some rank had finished"
                self._state.note("uneven", f"{done}; all now hold rank {source}'s model")
            if len(lockstep.active) == lockstep.size:
                lockstep.uneven_sums = 0
        return source if uneven else 0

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
        tracked.gradients.doubted = (
            True  # If it steps another optimizer, it may edit the gradients before that.
        )

    def _news(self) -> int:
        return NEWS if self.discovery and self.discovery.has_news() else 0

    def _catch_up(self, flags: int) -> None:
        """With what the script has built since the last step. It reads tensors, which a capture cannot."""
        if flags & NEWS:
            self.replicas.admit("share new modules", {})
        things = None if self._looked_around else self._look_around()
        self.reviews.before_step(things, self._state.steps - self.newest_optimizer_step)

    def _look_around(self) -> Mapping[str, Any]:
        """At the first step after a new optimizer, when the script has built all that it trains with."""
        self._looked_around = True
        found = visit(stack_roots()) if self._automatic else {}
        if self._automatic:
            self.replicas.learn_names(trainable(found), better=True)
        self._listener.first_step(found)
        return found

    def _agree_on_settings(self, optimizer: Optimizer, tracked: Tracked) -> None:
        differed = settings.adopt_leaders(self._lockstep, optimizer)
        if not differed or self._lockstep.any("agree on learning rates", self._warned_of_settings):
            return
        self._warned_of_settings = True
        if self._lockstep.leads:
            warn(
                f"The ranks disagree on {tracked.label}'s {', '.join(differed)}; rank {self._lockstep.rank}'s "
                "settings are used. If a scheduler follows a metric, give it hvdrl.mean(metric). If the ranks are in "
                "different iterations, after a `break` on their own data, agree on that with hvdrl.any()."
            )


def _require_supported(optimizer: Optimizer, params: list[Tensor]) -> None:
    if optimizer.defaults.get("differentiable"):
        raise UnsupportedError(
            f"{call_site()}: {type(optimizer).__name__}(differentiable=True) is not supported, because averaging "
            "cuts the graph of the gradients. Write the inner update with torch.autograd.grad or torch.func."
        )
    devices.require_own_gpu({param.device for param in params})
