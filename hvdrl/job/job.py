"""A job: the time for which hvdrl is switched on. It builds the parts, and owns the one stack of patches."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from hvdrl.base import messages, versions
from hvdrl.base.frames import call_site
from hvdrl.base.loops import Stack
from hvdrl.base.messages import warn
from hvdrl.base.patches import Patches, layer_of
from hvdrl.base.state import JobState
from hvdrl.comm import world
from hvdrl.comm.group import Group
from hvdrl.data.budget import Budget
from hvdrl.data.loaders import Loaders
from hvdrl.data.pace import Pace
from hvdrl.data.seeds import Seeds
from hvdrl.errors import Failure, UnsupportedError
from hvdrl.files.files import Files
from hvdrl.files.scope import Scope
from hvdrl.files.view import View
from hvdrl.host import trial
from hvdrl.host.placement import placement
from hvdrl.host.workers import Workers
from hvdrl.intercept import install
from hvdrl.job import counters, ending
from hvdrl.job.ranks import AutomaticRanks, Owner, Ranks
from hvdrl.job.registry import Registry
from hvdrl.job.trainings import Trainings
from hvdrl.options import Options
from hvdrl.report import sender
from hvdrl.report.best import Best
from hvdrl.report.reports import Reports
from hvdrl.report.run import SpooledRun
from hvdrl.report.verdict import Scale
from hvdrl.resume.checkpoints import Checkpoints
from hvdrl.resume.loop import Hooks
from hvdrl.resume.script import Notes
from hvdrl.sync.discovery import Discovery
from hvdrl.sync.engine import Engine
from hvdrl.sync.walk import Roots, stack_roots, visit, walk

_THE_SWEEPS = ("checkpoint_dir", "run_name", "experiment")


class Job:
    """The parts that need other ranks (`ranks`, and those that it holds) are None in one process."""

    def __init__(self, options: Options, automatic: bool = True) -> None:
        """A job that is not `automatic` only serves explicit calls, such as `DistributedOptimizer`."""
        self.automatic = automatic
        self.pid = os.getpid()
        self.on_close: list[Callable[[], None]] = []
        self.on_pool: list[Callable[[], None]] = []
        """Collectives through which adapters merge statistics that the core does not know."""
        if automatic and options.tracking and placement().rank == 0:
            sender.warm_up()
        self.world = world.connect(options)
        self.group: Group = self.world.lockstep if self.world else Group()
        self.state = JobState(options, self.group.size)
        self.reports = Reports(self.world, self.group, self.state, automatic)
        self.run = self.reports.run
        self._best = Best(self.state, self.run, self._modules, self.suspended)
        if isinstance(self.run, SpooledRun):
            self.run.on_metric = self._best.watch
        self.budget = Budget(self.state, self.group, self.reports.batch)
        self.pace = Pace(self.state, self.reports.scaled, speaks=self.group.rank == 0)
        self.workers = Workers()
        self.ranks: Ranks | None = None
        self.engine: Engine | None = None
        self.trainings: Trainings | None = None
        self.seeds: Seeds | None = None
        self.files: Files | None = None
        self.loaders: Loaders | None = None
        hooks = Hooks(
            self._start_loop,
            self._check_for_saving,
            self._counters,
            lambda: counters.notes(self.engine, self.seeds),
            self._restored,
            self._resumed,
            self.reports.summary,
            self.workers,
        )
        self.checkpoints = Checkpoints(self.group, self.state, self.run, hooks)
        self.patches = Patches()
        self._distributing = layer_of(self.patches)  # Those that pause while a rank works alone.
        self._registry = Registry(self.patches, speaks=self.group.rank == 0)
        self._stepped = False
        self._debugging = ExitStack()

    def open(self, outside: Stack = ()) -> None:
        """A collective. Patch what the job needs to hear of. `outside` is the code that the job is a part of."""
        self._follow_debug_option()
        self._best.require_honoured()
        install.reporting(self.patches, self.reports, self.state, self.group.rank, self.automatic)
        if self.world:
            self._join_ranks(self.world, outside)
        else:
            install.one_process(self.patches, self._count_lone_step)
        if self.automatic:
            install.vector_environments(self.patches, self.workers)
            self.checkpoints.open(self._view)
            if (
                "SLURM_JOB_ID" in os.environ
            ):  # There the MLflow writer does not outlast a rank that is killed.
                self.checkpoints.tidy_up_on_signals()
            self._registry.watch(self.state.options.disable_adapters)

    def close(self, error: BaseException | None, expected_work: bool = True) -> None:
        """End the job on this rank. Raises if it fails only now, as when the last check finds a drift."""
        try:
            if error is None:
                self._finish(expected_work)
        except BaseException as late:
            error = late
            raise
        finally:
            if error is not None:
                self.checkpoints.rescue(error)
            self._undo()
            if error is not None:
                ending.fail(self.world, self.run, error)
            sender.cool_down()
            if self.world:
                self.world.lockstep.reset()
                self.world.watchdog.on_abort = lambda failure: None

    def configure(self, values: Mapping[str, Any]) -> None:
        """Take the options of a `distribute` that is called inside this job."""
        state = self.state
        changed = {name: value for name, value in values.items() if getattr(state.options, name) != value}
        if trial.current():  # A sweep gives each trial a folder, a name and an experiment.
            changed = {name: value for name, value in changed.items() if name not in _THE_SWEEPS}
        fixed = {
            "tracking": self.run.opened or not state.options.tracking,
            **dict.fromkeys(["run_name", "experiment", "tags"], self.run.opened),
            "compression": state.training,
            "sooner": self.pace.rates is not None,
            **dict.fromkeys(["disable_adapters", "file_overlay", "show_ranks", "output_dir"], True),
            **dict.fromkeys(["checkpoint_dir", "resume"], bool(state.options.checkpoint_dir)),
        }
        for name, value in changed.items():
            if state.steps or fixed.get(name):
                raise UnsupportedError(
                    f"{call_site()}: it is too late to set {name}={value!r}, because the job around this code "
                    f"is under way. Set it on the outermost distribute(), or as HVDRL_{name.upper()}."
                )
        state.options = dataclasses.replace(state.options, **changed)
        self._best.require_honoured()
        if "tracking" in changed:
            self.run.cancel()
        if "debug" in changed:
            self._follow_debug_option()
        if self.engine and changed:
            world.connect(state.options)
        self.checkpoints.open(self._view)

    def expect_halves(self) -> None:
        """For an optimizer that sends 16-bit floats, which MPI cannot add."""
        world.connect(dataclasses.replace(self.state.options, compression="fp16"))

    def find(self, roots: Roots) -> dict[str, Any]:
        """The modules, optimizers, tensors and normalisers that can be reached from these, by path."""
        return walk(roots, self._registry.parts)

    def attach(self, roots: Roots, strict: bool = True, starts: bool = False) -> None:
        """Distribute whatever can be reached from these, from rank 0's values. A library `starts` its training so."""
        if self.ranks and self.state.distributed:
            self.ranks.attach(visit(roots, self._registry.parts), strict, starts)

    def start_training(self) -> None:
        """From here on each rank draws its own random numbers."""
        if self.trainings:
            self.trainings.start(declared=True)

    @contextmanager
    def inner_call(self) -> Iterator[None]:
        """Around a decorated function inside this job. What it trains ends with it, as in a job of its own."""
        self.run.sequence.hint()
        trainings = self.trainings
        before = trainings and (self.state.steps, trainings.count)
        yield
        if trainings and before != (self.state.steps, trainings.count):
            trainings.end()

    def pool(self) -> None:
        """Merge the normalisers and report the episodes. Every replica check does so too."""
        if self.engine and self.state.distributed:
            self.engine.replicas.statistics.merge()
        if not self.state.on_the_side:
            self._pooled()

    def check(self) -> None:
        """Run the replica check now."""
        if self.engine is None:
            self._checked()
        elif self.state.distributed:
            self.engine.check()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, this rank runs plain PyTorch."""
        before = self.state.suspended
        self._suspend(True)
        try:
            with self.files.working_alone() if self.files else nullcontext():
                yield
        finally:
            self._suspend(before)

    def leave_in_child(self) -> None:
        """In a forked child, which goes on with this rank's seeds and voice but takes no part in steps."""
        self._suspend(True)
        if self.seeds:
            self.seeds.in_child = True
        if self.files:
            self.files.view.leave_to_child()

    def _suspend(self, suspended: bool) -> None:
        self.state.suspended = suspended or not self.patches.active
        self._distributing.active = not self.state.suspended

    def _follow_debug_option(self) -> None:
        self._debugging.close()
        if self.state.options.debug:
            self._debugging.enter_context(messages.debug_output())

    def _join_ranks(self, connection: world.World, outside: Stack) -> None:
        connection.watchdog.on_abort = self._on_abort
        if self.group.rank == 0:
            versions.warn_of_untested_torch()
        owner = Owner(self.state, self.pace, self.workers, self._on_first_step, self._checked)
        if self.automatic:
            discovery = Discovery(self._registry.is_local)
            self.ranks = ranks = AutomaticRanks(
                connection, owner, self._distributing, discovery, self.patches, self.budget, outside
            )
            self.trainings, self.seeds = ranks.trainings, ranks.seeds
            self.files, self.loaders = ranks.files, ranks.loaders
        else:
            self.ranks = Ranks(connection, owner, self._distributing)
        self.engine = self.ranks.engine
        self.budget.on_division = partial(install.divided_batches, self._distributing, self.ranks.batches)

    def _on_abort(self, failure: Failure) -> None:
        """In the watchdog's thread, while the script may be anywhere."""
        self.checkpoints.rescue(None)
        if self.files:
            self.files.abandon()
        ending.record(self.world, self.run, failure)

    def _modules(self) -> dict[str, Any]:
        found = self.find(stack_roots())
        return {path: thing for path, thing in found.items() if isinstance(thing, torch.nn.Module)}

    def _counters(self) -> Mapping[str, Any]:
        return counters.stored(self.state, self.reports, self.engine, self.seeds)

    def _check_for_saving(self) -> None:
        if self.ranks:
            self.ranks.statistics.spares_workers = True
        try:
            self.check()
        finally:
            if self.ranks:
                self.ranks.statistics.spares_workers = False

    def _start_loop(self) -> None:
        """A collective. No stream may be set apart later, when it has taken a checkpoint's state."""
        if self.seeds and self.state.distributed:
            self.seeds.compare()
        self.start_training()

    def _restored(self, things: Mapping[str, Any], notes: Notes) -> None:
        found = visit([*things.items(), *stack_roots()], self._registry.parts) if self.engine else {}
        counters.take_notes(notes, found | dict(things), self.engine, self.seeds)

    def _resumed(self, step: int) -> None:
        self.run.tag("hvdrl.resumed_at_step", step)

    def _view(self) -> View:
        if self.files:
            return self.files.view
        install.one_set_of_files(self.patches, view := View(None, Scope(), None))
        return view

    def _count_lone_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not torch.compiler.is_compiling():
            self.state.count_step(optimizer)
            if not self._stepped:
                self._stepped = True
                self.checkpoints.first_step(self.find)
                self.reports.start([optimizer])
        elif not self._stepped:
            self._stepped = True

    def _on_first_step(self, in_use: Iterable[Any]) -> None:
        assert self.ranks is not None
        self._registry.require_working(in_use)
        if self._stepped:
            return
        self._stepped = True
        self.budget.require_honoured()
        self.checkpoints.first_step(self.find)
        if self.automatic and not self.budget.saves_time:
            self.reports.summary.note(
                "speed",
                "each rank takes all of the script's steps, so the job will not end earlier; with --split it does",
            )
        self.reports.start(self.ranks.engine.optimizers())

    def _pooled(self) -> None:
        for merge in self.on_pool:
            merge()
        self.reports.episodes.report()

    def _checked(self) -> None:
        self._pooled()
        if self.files:
            self.files.meet()
        self.reports.speed.report()
        if self.engine and (scales := self.engine.noise.pool()):
            self.run.own_metrics({"hvdrl/noise_scale": scales})

    def _conclude(self) -> None:
        found = self.engine.noise.estimates() if self.engine else {}
        scales = {name: Scale(estimate.scale, estimate.is_bound) for name, estimate in found.items()}
        self.reports.conclude(self.engine.checks if self.engine else 0, scales)

    def _finish(self, expected_work: bool) -> None:
        if self.engine:
            self.engine.close()
        else:
            self._checked()
        for callback in self.on_close:
            callback()
        # A job that resumes at its last step has nothing left to do.
        stepped = self.group.any("finish the job", self._stepped or self.state.steps > 0)
        seems_to_train = self.engine and (self.engine.has_gradients or self.engine.replicas.differed)
        if not stepped and seems_to_train and expected_work and self.group.rank == 0:
            warn(
                "No optimizer stepped in this job, so whatever it has learned is rank 0's alone. hvdrl works through "
                "torch.optim.Optimizer.step(), in the rank's own process."
            )
        self._best.warn_if_unused()
        if self.files:
            self.files.finish()
        self.checkpoints.settle_files()
        self._conclude()
        if self.ranks:
            self.ranks.findings.repeat()
        if self.trainings:  # Last, so that the other ranks hear of a warning that a filter has made an error.
            self.trainings.finish()
        if stepped or expected_work or self.run.opened:
            self.run.end("FINISHED", seconds=None)

    def _undo(self) -> None:
        self._suspend(True)
        with ExitStack() as stack:
            stack.callback(self.checkpoints.close)
            stack.callback(self._debugging.close)
            if self.files:
                stack.callback(self.files.abandon)
            stack.callback(self.patches.undo)
