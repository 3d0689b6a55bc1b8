"""A job: the time for which hvdrl is switched on. It owns every patch, and undoes them all when it closes."""

import dataclasses
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvdrl.comm import children, devices, egl, world
from hvdrl.comm.group import Group
from hvdrl.data.budget import Budget
from hvdrl.data.loaders import Loaders
from hvdrl.data.seeds import Seeds
from hvdrl.ending import fail_together
from hvdrl.errors import Failure, Preempted, UnsupportedError, warn
from hvdrl.frames import call_site
from hvdrl.options import Options
from hvdrl.plugins.patches import Patches
from hvdrl.plugins.registry import Registry
from hvdrl.report import console, script_mlflow, tensorboard
from hvdrl.report import failure as printing
from hvdrl.report.episodes import Episodes
from hvdrl.report.files import Files
from hvdrl.report.provenance import Provenance
from hvdrl.report.run import Run, SpooledRun
from hvdrl.report.speed import Speed
from hvdrl.report.summary import Summary
from hvdrl.resume.checkpoints import Checkpoints
from hvdrl.sync.engine import Engine, Events
from hvdrl.sync.walk import Roots, walk

_FIXED_AT_OPEN = ("tracking",)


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
        self.run = SpooledRun(self._params) if options.tracking and self.group.rank == 0 else Run()
        self.provenance = Provenance(self.run)
        self.budget = Budget(self)
        self.episodes = Episodes(self.group, self.run)
        self.engine: Engine | None = None
        self.seeds: Seeds | None = None
        self.files: Files | None = None
        self.loaders: Loaders | None = None
        self.checkpoints = Checkpoints(self)
        self._patches = Patches()  # For adapters and reports. They stay on under `main_only`.
        self._rank_patches = Patches()  # For what makes sense only while the ranks work together.
        self._registry = Registry(self._patches)
        self._summary = Summary(speaks=self.group.rank == 0)
        self.speed = Speed(self.group, self.run)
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
        if isinstance(self.run, SpooledRun):
            script_mlflow.share_run(patches, self.run)
            if self.automatic:
                tensorboard.forward_scalars(patches, self.run)
                self.provenance.watch(patches)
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
            if error is not None and self._world:
                fail_together(self._world, error, self._record)
            elif error is not None:
                if isinstance(error, Preempted):
                    printing.show(error, 0)
                self._record(Failure.of(error))
            if self._world:
                self._world.lockstep.reset()
                self._world.watchdog.on_abort = lambda failure: None

    def configure(self, values: Mapping[str, Any]) -> None:
        """Take the options of a `distribute` that is called inside this job."""
        changed = {name: value for name, value in values.items() if getattr(self.options, name) != value}
        for name, value in changed.items():
            fixed = name in _FIXED_AT_OPEN or (
                name in ("checkpoint_dir", "resume") and self.options.checkpoint_dir
            )
            if fixed or self.steps or (name == "compression" and self.training):
                raise UnsupportedError(
                    f"{call_site()}: it is too late to set {name}={value!r}, because the job around this code "
                    f"is under way. Set it on the outermost distribute(), or as HVDRL_{name.upper()}."
                )
        self.options = dataclasses.replace(self.options, **changed)
        if self.engine and changed:
            self.engine.options = self.options
            world.connect(self.options)
        self.checkpoints.open()

    def route_through_horovod(self) -> None:
        """For an optimizer that sends 16-bit floats, which MPI cannot add."""
        self.options = dataclasses.replace(self.options, transport="horovod")
        world.connect(self.options)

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
        self._summary.note(topic, text)

    def announce_now(self, topic: str, text: str) -> None:
        self._summary.say(topic, text)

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
        connection.watchdog.on_abort = self._record
        events = Events(self.start_training, self._on_first_step, self._checked, self._registry.is_local)
        self.engine = Engine(lockstep, self.options, events, self.automatic)
        if not self.automatic:
            return
        self._divide_threads(devices.thread_share(connection.seats, lockstep.rank))
        children.tie_children(patches)
        if lockstep.rank:
            console.silence(patches, lockstep.rank)
            tensorboard.silence(patches)
            script_mlflow.use_scratch_store(patches)
        self.seeds = Seeds(lockstep, patches)
        self.files = Files(lockstep, self._rank_patches)
        self.loaders = Loaders(lockstep, self, self._rank_patches)
        if connection.seats[lockstep.rank].gpu:
            patches.set_variables(egl.variables(torch.cuda.current_device()))

    def _divide_threads(self, share: int) -> None:
        if "OMP_NUM_THREADS" not in os.environ:
            before = torch.get_num_threads()
            torch.set_num_threads(min(before, share))
            self._patches.on_undo(lambda: torch.set_num_threads(before))
            self._patches.on_undo(threadpool_limits(share, user_api="blas").restore_original_limits)

    def _count_lone_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._lone_steps += 1
            if not self._stepped:
                self._stepped = True
                self.checkpoints.require_honoured()
                self._announce([optimizer])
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
        self._announce(self.engine.optimizers())

    def _announce(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.provenance.record()
        self.speed.start(self.samples)
        lines = {"ranks": "1 (plain PyTorch)"}
        if self._world:
            seats = self._world.seats
            hosts = len({seat.host for seat in seats})
            where = f"{len({seat.gpu for seat in seats})} GPUs" if seats[0].gpu else "CPUs"
            kinds = Counter(type(optimizer).__name__ for optimizer in optimizers)
            lines = {
                "ranks": f"{len(seats)} on {hosts} host{'s' * (hosts > 1)}",
                "devices": f"{where}, {torch.get_num_threads()} torch thread(s) per rank",
                "transport": self._world.transport,
                "optimizers": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
            }
        self._summary.show(lines, {"MLflow": self.run.describe()})

    def _pooled(self) -> None:
        for merge in self.on_pool:
            merge()
        self.episodes.report()

    def _checked(self) -> None:
        self._pooled()
        if self.files:
            self.files.settle()
        self.speed.report(self.steps, self.samples)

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
        stepped = any(self.group.gather("finish the job", self._stepped or self.steps > 0).values())
        if not stepped and expected_work and self.group.rank == 0:
            warn(
                "No optimizer stepped in this job, so hvdrl distributed nothing. It works through "
                "torch.optim.Optimizer.step(), in the rank's own process."
            )
        if stepped or expected_work or getattr(self.run, "opened", False):
            self.run.end("FINISHED", seconds=None)

    def _undo(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.checkpoints.close)
            stack.callback(self._patches.undo)
            stack.callback(self._rank_patches.undo)
            if self.engine:
                stack.callback(self.engine.patches.undo)

    def _record(self, failure: Failure) -> None:
        status = "KILLED" if failure.interrupted else "FAILED"
        if self.group.rank == 0:
            script_mlflow.keep_status_at_exit(status)
        reason = f"{failure.summary}\n\n{failure.traceback}"
        self.run.end(status, reason, seconds=world.RECORDING - 1 if self._world else None)

    def _params(self) -> dict[str, Any]:
        shape: dict[str, Any] = {"size": self.group.size, "command": shlex.join(sys.argv)}
        if self._world:
            hosts = len({seat.host for seat in self._world.seats})
            shape |= {"hosts": hosts, "device": devices.device(), "transport": self._world.transport}
        return {"hvdrl": dataclasses.asdict(self.options) | shape}
