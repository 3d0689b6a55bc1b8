"""The parts of a job that exist only where there are other ranks, and how they are wired together."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from hvdrl.base.loops import Stack
from hvdrl.base.objects import attributes
from hvdrl.base.patches import Patches
from hvdrl.base.state import JobState
from hvdrl.comm.world import World
from hvdrl.data import streams
from hvdrl.data.budget import Budget
from hvdrl.data.loaders import Loaders
from hvdrl.data.overlap import Overlaps
from hvdrl.data.pace import Pace
from hvdrl.data.seeds import Seeds
from hvdrl.files.files import Files
from hvdrl.host import link
from hvdrl.host.workers import Workers
from hvdrl.intercept import experience, install
from hvdrl.job.trainings import Trainings
from hvdrl.report.findings import Findings
from hvdrl.sync import local, walk
from hvdrl.sync.batches import Batches
from hvdrl.sync.breaks import Breaks
from hvdrl.sync.discovery import Discovery
from hvdrl.sync.engine import Engine
from hvdrl.sync.sameness import Sameness
from hvdrl.sync.statistics import Statistics

_NO_DATA = (type, ModuleType)


class Owner(NamedTuple):
    """What these parts need from their job."""

    state: JobState
    pace: Pace
    workers: Workers
    first_step: Callable[[Iterable[Any]], None]
    checked: Callable[[], None]


class Ranks:
    """All that a job needs for explicit calls, such as `DistributedOptimizer`: it never looks at the script.

    It is the engine's listener.
    """

    def __init__(
        self, world: World, owner: Owner, distributing: Patches, discovery: Discovery | None = None
    ) -> None:
        """`distributing` are the patches that pause while a rank works alone."""
        lockstep, state = world.lockstep, owner.state
        self._owner = owner
        self.workers = owner.workers
        self.batches = Batches(lockstep, state)
        self.findings = Findings(lockstep)
        self.overlaps = Overlaps(lockstep, state, local.holds)
        self.statistics = Statistics(lockstep, self.workers)
        self._sameness = Sameness(lockstep, state, self.findings.say, discovery is not None)
        self.engine = Engine(lockstep, state, self, discovery, self.statistics, self._sameness)
        install.steps(distributing, self.engine)

    def attach(self, things: Mapping[str, Any], strict: bool, starts: bool) -> None:
        """A collective. Distribute what a visit has found, from rank 0's values. It may be what `starts` a training."""
        self.engine.admit(walk.trainable(things), strict)

    def building(self) -> None: ...

    def built(self, optimizer: Optimizer) -> None: ...

    def stepping(self, optimizer: Optimizer, captured: bool) -> float:
        return self._owner.pace.lr_factor(
            optimizer, ramp=not captured
        )  # A graph would keep the ramp's value.

    def stepped(self, optimizer: Optimizer) -> None: ...

    def first_step(self, things: Mapping[str, Any]) -> None:
        self._owner.first_step(walk.trainable(things).values())

    def checked(self) -> None:
        self._sameness.compare()
        self._owner.checked()


class AutomaticRanks(Ranks):
    """Adds what keeps a whole script to one program: its seeds, loaders, files and children."""

    def __init__(
        self,
        world: World,
        owner: Owner,
        distributing: Patches,
        discovery: Discovery,
        patches: Patches,
        budget: Budget,
        outside: Stack,
    ) -> None:
        """A collective. `outside` is the code around the job."""
        super().__init__(world, owner, distributing, discovery)
        self._group = lockstep = world.lockstep
        self._state = state = owner.state
        self._attached: Mapping[str, Any] = {}
        self._is_new, self._budget = True, budget
        self._breaks = Breaks(lockstep, self.findings.say)
        self.seeds = Seeds(lockstep, state)
        self.trainings = trainings = Trainings(state, self.seeds, self.engine, self, outside)
        self.files: Files | None = None
        if state.options.file_overlay:
            self.files = Files(lockstep, state, trainings.refresh)
            install.one_set_of_files(patches, self.files.view)
        self.loaders = Loaders(lockstep, state, budget, self.overlaps, self)
        self._reach_workers = install.rank(patches, world.hardware, lockstep.rank, state, self.workers)
        self._reach_imports = install.randomness(patches, self.seeds, trainings.refresh, trainings.seeding)
        self._follow_normalisers = install.data(
            distributing, self.loaders, self.statistics, self.workers, trainings.refresh
        )
        self._environments = experience.Switch(
            patches, partial(experience.of_environments, self._environment_used)
        )
        self._modules = experience.Switch(patches, partial(experience.of_modules, trainings.module_used))
        self._untrained = self.engine.reviews.untrained
        self.engine.reviews.on_review = self._reviewed
        if not lockstep.agree("compare the hashing of strings", hash("hvdrl")):
            state.note(
                "sets", "the ranks list a set of strings in different orders. Launch with PYTHONHASHSEED=0"
            )

    def attach(self, things: Mapping[str, Any], strict: bool, starts: bool) -> None:
        self.trainings.meet()
        super().attach(things, strict, starts)
        for thing in things.values():
            if issubclass(type(thing), Optimizer):
                self.trainings.expect(thing)
        self._attached = things if starts else {}
        try:
            if starts and self.engine.optimizers():
                self.trainings.start(declared=True)
        finally:
            self._attached = {}
        if strict:
            self.statistics.track(things)

    def building(self) -> None:
        self.trainings.meet()

    def built(self, optimizer: Optimizer) -> None:
        self.trainings.built(optimizer)

    def stepping(self, optimizer: Optimizer, captured: bool) -> float:
        if not captured:
            self.trainings.stepping(optimizer, self._sameness.note_restart)
            self._breaks.note_step()
        return super().stepping(optimizer, captured)

    def stepped(self, optimizer: Optimizer) -> None:
        self.trainings.stepped(optimizer)

    def first_step(self, things: Mapping[str, Any]) -> None:
        super().first_step(things)
        self.trainings.first_step()
        self._breaks.look()
        self.waiting_changed()
        if self._group.any("compare the script's data", self._is_new):
            self._is_new, variables = False, walk.script_variables()
            own = {name: thing for name, thing in variables.items() if not issubclass(type(thing), _NO_DATA)}
            inner = {
                f"{name}.{key}": value for name, thing in own.items() for key, value in attributes(thing)
            }
            self.overlaps.compare_variables(variables | inner)

    def checked(self) -> None:
        self.seeds.compare()
        self._breaks.compare()
        self.waiting_changed()
        super().checked()

    def waiting_changed(self) -> None:
        self._environments.turn(
            bool(self.trainings.waiting or self._breaks.waiting or self._untrained.following)
        )
        self._modules.turn(bool(self.trainings.waiting))

    def parted(self, anew: bool) -> None:
        link.own().count_parting()
        if self.files:
            self.files.view.appends.pause()
        if not anew:
            self.seeds.part(())
            return
        self._is_new = True
        self.overlaps.restart()
        things = walk.visit([*self._attached.items(), *walk.stack_roots()])
        self.seeds.part(streams.among(things.values()))
        for envs in filter(self.workers.has_them, things.values()):
            self._reach_workers(envs)
        self._reach_imports()
        self._follow_normalisers(things.values())
        self.statistics.note_parting(things)
        self._untrained.note_parting(things)

    def rejoined(self) -> None:
        self._budget.release()
        if self.files:
            self.files.view.appends.resume()

    def is_local(self, thing: object) -> bool:
        return local.holds(thing)

    def is_about_to_train(self) -> bool:
        """Not under `torch.no_grad()`, and not if all that is trained is in evaluation mode."""
        self.trainings.refresh()
        modules = (module for _, module in self.engine.replicas.named_modules())
        modes = {m.training for m in modules if any(p.requires_grad for p in m.parameters(recurse=False))}
        if not torch.is_grad_enabled() or modes == {False}:
            return False
        self.trainings.experience()
        return self._state.training

    def _reviewed(self, things: Mapping[str, Any]) -> None:
        self._follow_normalisers(things.values())
        self.waiting_changed()

    def _environment_used(self, environment: object, method: str) -> None:
        self._untrained.environment_used(environment, method)
        if self.trainings.waiting or self._breaks.waiting:
            self._breaks.environment_used()
            self.trainings.experience(collects=True)
            self.waiting_changed()
