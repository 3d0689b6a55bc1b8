"""The parts of a job that exist only where there are other ranks, and how they are wired together."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from hvdrl.base.patches import Patches
from hvdrl.base.state import JobState
from hvdrl.comm.world import World
from hvdrl.data.budget import Budget
from hvdrl.data.extent import Stack
from hvdrl.data.loaders import Loaders, Surroundings
from hvdrl.data.seeds import Seeds
from hvdrl.files.files import Files
from hvdrl.host import link
from hvdrl.host.workers import Workers
from hvdrl.intercept import install
from hvdrl.job.audit import Audit
from hvdrl.job.trainings import Effects, Trainings
from hvdrl.sync import local, walk
from hvdrl.sync.engine import Engine, Events
from hvdrl.sync.statistics import Statistics


class Owner(NamedTuple):
    """What these parts need from their job."""

    state: JobState
    note: Callable[[str, str], None]
    is_local: Callable[[Any], bool]
    first_step: Callable[[Iterable[Any]], None]
    checked: Callable[[], None]
    lr_factor: Callable[[Optimizer, bool], float]


class Ranks:
    """All that a job needs for explicit calls, such as `DistributedOptimizer`: it never looks at the script."""

    automatic = False

    def __init__(self, world: World, owner: Owner, distributing: Patches) -> None:
        """`distributing` are the patches that pause while a rank works alone."""
        self._owner = owner
        self.workers = Workers()
        self.audit = Audit(world.lockstep, owner.state, owner.is_local, self.automatic)
        self.statistics = Statistics(world.lockstep, self.workers)
        events = Events(
            building=self._building,
            built=self._built,
            stepping=self._stepping,
            stepped=self._stepped,
            first_step=self._first_step,
            rates_differ=self.audit.explain_rates,
            checked=self._checked,
            note=owner.note,
            own_gradients=self.audit.sameness.note,
            is_local=owner.is_local,
            lr_factor=owner.lr_factor,
        )
        self.engine = Engine(world.lockstep, owner.state, events, self.statistics, self.automatic)
        install.steps(distributing, self.engine, self.audit.sameness)

    def attach(self, things: Mapping[str, Any], strict: bool) -> None:
        """A collective. Distribute what a visit has found, starting from rank 0's values."""
        self.engine.admit(walk.trainable(things), strict)

    def _building(self) -> None: ...

    def _built(self, optimizer: Optimizer) -> None: ...

    def _stepping(self, optimizer: Optimizer) -> None: ...

    def _stepped(self, optimizer: Optimizer) -> None: ...

    def _first_step(self, things: Mapping[str, Any]) -> None:
        self._owner.first_step(walk.trainable(things).values())
        self.audit.first_step(things)

    def _checked(self) -> None:
        self.audit.checked()
        self._owner.checked()


class AutomaticRanks(Ranks):
    """Adds what keeps a whole script to one program: its seeds, loaders, files and children."""

    automatic = True

    def __init__(
        self,
        world: World,
        owner: Owner,
        distributing: Patches,
        patches: Patches,
        budget: Budget,
        outside: Stack,
    ) -> None:
        """A collective. `outside` is the code around the job."""
        super().__init__(world, owner, distributing)
        lockstep, state = world.lockstep, owner.state
        self._attached: Mapping[str, Any] = {}
        self.seeds = Seeds(lockstep, state)
        effects = Effects(self._part, self.audit.sameness.note_restart, self.engine.meet, self.engine.settle)
        self.trainings = trainings = Trainings(state, self.seeds, effects, outside)
        self.files: Files | None = None
        if state.options.file_overlay:
            self.files = Files(lockstep, world.place.local_rank, partial(owner.note, "files"))
            install.one_set_of_files(patches, self.files.view)
        around = Surroundings(
            partial(owner.note, "shards"), trainings.notice, local.holds, self._is_recurrent
        )
        self.loaders = Loaders(lockstep, state, budget, self.audit.overlaps, around)
        self._reach_workers = install.rank(patches, world.hardware, lockstep.rank, state, self.workers)
        self._reach_imports = install.chance(patches, self.seeds, trainings.notice, trainings.seeding)
        self._follow_normalisers = install.data(distributing, self.loaders, self.statistics, trainings.notice)
        if not lockstep.agree("compare the hashing of strings", hash("hvdrl")):
            owner.note(
                "sets", "the ranks list a set of strings in different orders. Launch with PYTHONHASHSEED=0"
            )

    def attach(self, things: Mapping[str, Any], strict: bool) -> None:
        self.trainings.meet()
        super().attach(things, strict)
        optimizers = [thing for thing in things.values() if issubclass(type(thing), Optimizer)]
        if self.engine.optimizers() if strict else optimizers:
            self._attached = things
            try:
                self.trainings.start_with(optimizers)
            finally:
                self._attached = {}
            self.statistics.track(things)
            self.audit.attached(things)

    def _building(self) -> None:
        self.trainings.meet()

    def _built(self, optimizer: Optimizer) -> None:
        self.trainings.built(optimizer)
        self.loaders.compare_new()

    def _stepping(self, optimizer: Optimizer) -> None:
        self.trainings.stepping(optimizer)
        self.audit.breaks.note_step()

    def _stepped(self, optimizer: Optimizer) -> None:
        self.trainings.stepped(optimizer)

    def _part(self, anew: bool) -> None:
        self.audit.note_parting(anew)
        link.own().count_parting()
        if not (anew or self._attached):
            self.seeds.part((), search=False)
            return
        things = walk.visit([*self._attached.items(), *walk.stack_roots()])
        self.seeds.part(walk.torch_generators(things), search=anew)
        for envs in filter(self.workers.has_them, things.values()):
            self._reach_workers(envs)
        self._reach_imports()
        self._follow_normalisers(things.values())
        self.statistics.note_parting(things)

    def _is_recurrent(self) -> bool:
        return any(
            isinstance(module, (nn.RNNBase, nn.RNNCellBase)) for module in self.engine.replicas.modules()
        )
