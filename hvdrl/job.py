"""A job: the time for which hvdrl is switched on. It owns every patch, and undoes them all when it closes."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvdrl import ending
from hvdrl.comm import resources, world
from hvdrl.comm.group import Group
from hvdrl.data.budget import Budget
from hvdrl.data.loaders import Loaders
from hvdrl.data.seeds import Seeds
from hvdrl.errors import UnsupportedError, warn
from hvdrl.frames import call_site
from hvdrl.options import Options
from hvdrl.plugins.patches import Patches
from hvdrl.plugins.registry import Registry
from hvdrl.report.files import Files
from hvdrl.report.reports import Reports
from hvdrl.resume.checkpoints import Checkpoints
from hvdrl.sync.engine import Engine, Events
from hvdrl.sync.walk import Roots, walk


class Job:
    def __init__(self, options: Options, automatic: bool = True) -> None:
        """A job that is not `automatic` only serves explicit calls, such as `DistributedOptimizer`."""
        self.options = options
        self.automatic = automatic
        self.pid = os.getpid()
        self.samples = 0
        """How many samples this rank has trained on, where an adapter or a loader counts them."""
        self.on_close: list[Callable[[], None]] = []
        self.on_pool: list[Callable[[], None]] = []
        """Collectives through which adapters merge statistics that the core does not know."""
        self._world = world.connect(options)
        self.group: Group = self._world.lockstep if self._world else Group()
        self.reports = Reports(self._world, self.group, lambda: self.options)
        self.run, self.episodes = self.reports.run, self.reports.episodes
        self.budget = Budget(self)
        self.engine: Engine | None = None
        self.seeds: Seeds | None = None
        self.files: Files | None = None
        self.loaders: Loaders | None = None
        self.checkpoints = Checkpoints(self)
        self._patches = Patches()  # For adapters and reports. They stay on under `main_only`.
        self._rank_patches = Patches()  # For what makes sense only while the ranks work together.
        self._registry = Registry(self._patches)
        self._lone_steps = 0
        self._stepped = False
        self._holding_start = False

    @property
    def training(self) -> bool:
        return self.seeds is not None and self.seeds.training

    @property
    def steps(self) -> int:
        return self.engine.reducer.steps if self.engine else self._lone_steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._lone_steps = count
        if self.engine:
            self.engine.reducer.steps = count

    @property
    def together(self) -> bool:
        """Whether other ranks are running this code too."""
        return self.engine is not None and self._rank_patches.active

    def open(self) -> None:
        patches = self._patches
        self.reports.take_over_loggers(patches, self.automatic)
        if self._world:
            self._join_ranks(self._world)
        else:
            patches.on_undo(register_optimizer_step_post_hook(self._count_lone_step).remove)
        if self.automatic:
            self.checkpoints.open()
            self._registry.watch()

    def close(self, error: BaseException | None, expected_work: bool = True) -> None:
        """End the job on this rank. Raises if it fails only now, as when the last check finds a drift."""
        try:
            if error is None:
                self._finish(expected_work)
        except BaseException as late:
            error = late
            raise
        finally:
            self._undo()
            if error is not None:
                ending.fail(self._world, self.run, error)
            if self._world:
                self._world.lockstep.reset()
                self._world.watchdog.on_abort = lambda failure: None

    def configure(self, values: Mapping[str, Any]) -> None:
        """Take the options of a `distribute` that is called inside this job."""
        changed = {name: value for name, value in values.items() if getattr(self.options, name) != value}
        fixed = {
            "tracking": self.run.opened or not self.options.tracking,
            "compression": self.training,
            **dict.fromkeys(["checkpoint_dir", "resume"], bool(self.options.checkpoint_dir)),
        }
        for name, value in changed.items():
            if self.steps or fixed.get(name):
                raise UnsupportedError(
                    f"{call_site()}: it is too late to set {name}={value!r}, because the job around this code "
                    f"is under way. Set it on the outermost distribute(), or as HVDRL_{name.upper()}."
                )
        self.options = dataclasses.replace(self.options, **changed)
        if "tracking" in changed:
            self.run.cancel()
        if self.engine and changed:
            self.engine.options = self.options
            world.connect(self.options)
        self.checkpoints.open()

    def expect_halves(self) -> None:
        """For an optimizer that sends 16-bit floats, which MPI cannot add."""
        world.connect(dataclasses.replace(self.options, compression="fp16"))

    def find(self, roots: Roots) -> dict[str, Any]:
        return walk(roots, self._registry.parts)

    def attach(self, roots: Roots, strict: bool = True) -> None:
        """Distribute whatever can be reached from these, starting from rank 0's values."""
        if self.engine and self.together:
            self.engine.admit(self.find(roots), strict)
            if self.engine.optimizers():
                self.start_training()

    def start_training(self) -> None:
        """From here on each rank draws its own random numbers."""
        if self.seeds and self.together and not self._holding_start:
            self.seeds.start_training()

    @contextmanager
    def before_training(self) -> Iterator[None]:
        """For an adapter whose library builds optimizers ahead of training."""
        before, self._holding_start = self._holding_start, True
        try:
            yield
        finally:
            self._holding_start = before

    def note(self, topic: str, text: str) -> None:
        """Add a line to the start summary."""
        self.reports.summary.note(topic, text)

    def pool(self) -> None:
        """Merge the normalisers and report the episodes. Every replica check does so too."""
        if self.engine and self.together:
            self.engine.replicas.merge_normalisers()
        if self.together or not self.engine:
            self._pooled()

    def keep(self, name: str, save: Callable[[str], object]) -> None:
        """Have the run store the file that `save` writes to a path."""
        with self.suspended():
            self.run.artifact(name, save)

    def for_writing(self, path: Any) -> Any:
        """Where this rank writes what the script saves to `path`, so that only rank 0's file is left."""
        return self.files.for_writing(path) if self.files and self.together else path

    def for_reading(self, path: Any) -> Any:
        return self.files.for_reading(path) if self.files else path

    def check(self) -> None:
        """Run the replica check now."""
        if self.engine is None:
            self._checked()
        elif self.together:
            self.engine.check()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, this rank runs plain PyTorch."""
        with self._rank_patches.paused(), self.engine.patches.paused() if self.engine else nullcontext():
            yield

    def leave_in_child(self) -> None:
        """In a forked child, which goes on with this rank's seeds and voice but takes no part in steps."""
        self._rank_patches.active = False
        if self.seeds:
            self.seeds.in_child = True
        if self.engine:
            self.engine.patches.active = False

    def _join_ranks(self, connection: world.World) -> None:
        patches, lockstep = self._patches, connection.lockstep
        connection.watchdog.on_abort = partial(ending.record, connection, self.run)
        replayed = partial(
            self.note, "graphs", "captured steps sum through torch.distributed, inside the graph"
        )
        events = Events(
            self.start_training, self._on_first_step, self._checked, replayed, self._registry.is_local
        )
        self.engine = Engine(lockstep, self.options, events, self.automatic)
        if not self.automatic:
            return
        resources.confine(patches, connection.seats, lockstep.rank)
        self.seeds = Seeds(lockstep, patches)
        self.files = Files(lockstep, self._rank_patches)
        self.loaders = Loaders(lockstep, self, self._rank_patches)

    def _count_lone_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._lone_steps += 1
            if not self._stepped:
                self._stepped = True
                self.checkpoints.require_honoured()
                self.reports.start([optimizer], self.samples)
        elif not self._stepped:
            self._stepped = True

    def _on_first_step(self) -> None:
        assert self.engine is not None
        if self._stepped:
            return
        self._stepped = True
        self.budget.require_honoured()
        self.checkpoints.require_honoured()
        if self.training or not self.automatic:
            self.engine.reducer.warn_if_identical()
        self.start_training()
        self.reports.start(self.engine.optimizers(), self.samples)

    def _pooled(self) -> None:
        for merge in self.on_pool:
            merge()
        self.episodes.report()

    def _checked(self) -> None:
        self._pooled()
        if self.files:
            self.files.settle()
        self.reports.speed.report(self.steps, self.samples)

    def _finish(self, expected_work: bool) -> None:
        if self.engine and self._world:
            self.engine.close()
            if uneven := self._world.lockstep.uneven_sums:
                self.note(
                    "uneven",
                    f"{uneven} steps were taken after some rank had finished; all now hold rank 0's model",
                )
        else:
            self._checked()
        for callback in self.on_close:
            callback()
        # A job that resumes at its last step has nothing left to do.
        stepped = self.group.any("finish the job", self._stepped or self.steps > 0)
        if not stepped and expected_work and self.group.rank == 0:
            warn(
                "No optimizer stepped in this job, so hvdrl distributed nothing. It works through "
                "torch.optim.Optimizer.step(), in the rank's own process."
            )
        if stepped or expected_work or self.run.opened:
            self.run.end("FINISHED", seconds=None)

    def _undo(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.checkpoints.close)
            stack.callback(self._patches.undo)
            stack.callback(self._rank_patches.undo)
            if self.engine:
                stack.callback(self.engine.patches.undo)
