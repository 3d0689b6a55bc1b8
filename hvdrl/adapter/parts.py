"""The parts of a `Session`, one for each question that an adapter has. Each works in one process too."""

import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from hvdrl.adapter.episodes import shared_episodes
from hvdrl.adapter.rollouts import Rollouts
from hvdrl.adapter.sooner import Sooner
from hvdrl.base import asked
from hvdrl.base.fingerprint import fingerprint
from hvdrl.base.messages import warn
from hvdrl.comm import world
from hvdrl.data import budget, pace, shards
from hvdrl.data.seeds import Seeds
from hvdrl.files import scope
from hvdrl.files.paths import Paths, Use
from hvdrl.job import open_jobs
from hvdrl.job.job import Job
from hvdrl.report.run import Destination, SpooledRun
from hvdrl.report.training import Model as Recorded
from hvdrl.resume.loop import Loop
from hvdrl.resume.replay import Replay
from hvdrl.sync import agents

T = TypeVar("T")
_ROUND_BYTES = 32 << 20
samples_hooks: list[Callable[[Any], Any]] = []
"""The conformance check's, which sees or replaces each batch."""


class _Part:
    def __init__(self, job: Job) -> None:
        self._job = job


class Model(_Part):
    """How do the ranks keep one model?"""

    def attach(self, things: Mapping[str, Any], settings: Mapping[str, Any] | None = None) -> None:
        """A collective. Give all ranks rank 0's copy of what these agents hold, and start the training.

        It raises if the ranks differ in a number among the `settings`, which by default are the agents' floats.
        """
        self._job.attach(things.items(), starts=True)
        if self._job.state.distributed:
            agents.require_same(world.group(), agents.settings_of(things) if settings is None else settings)

    def share(self, name: str, module: Module) -> None:
        """A collective. Give all ranks rank 0's copy of one module, without starting the training."""
        if engine := open_jobs.engine():
            engine.admit({name: module})

    def building(self) -> AbstractContextManager[None]:
        """An optimizer that is built inside waits for `attach`. Until then the ranks draw alike, whatever they use."""
        return self._job.trainings.building() if self._job.trainings else nullcontext()

    @contextmanager
    def training_call(self) -> Iterator[None]:
        """A collective, around a library's training call. When that returns, the ranks draw alike again."""
        job = self._job
        with job.run.sequence.one_training(), job.trainings.call() if job.trainings else nullcontext():
            yield

    def end_training(self) -> None:
        """A collective. Have the ranks draw alike again, unless this code is a part of a larger training."""
        if self._job.trainings:
            self._job.trainings.end()

    def average_gradients(self, optimizer: Optimizer) -> None:
        """A collective. Average now, for a library that reads or edits the gradients before the step."""
        if engine := open_jobs.engine():
            engine.synchronize(optimizer)

    def check(self) -> None:
        """A collective. Run the replica check, as is right before an evaluation or a save."""
        self._job.check()

    def pool(self) -> None:
        """A collective. Merge the ranks' normalisers and report their episodes, as each check does too."""
        self._job.pool()

    def on_pool(self, merge: Callable[[], None]) -> None:
        """Have `pool` call this collective, to merge statistics that hvdrl does not know."""
        self._job.on_pool.append(merge)


class Data(_Part):
    """Which data, and which seeds, are this rank's?"""

    def partition(self, weights: Sequence[float], noun: str, otherwise: str) -> list[list[int]]:
        """Divide items by weight, such as episodes by length. This rank's indices are at `group.position`.

        If there are fewer items than ranks, the error calls them `noun`, and offers `otherwise` as a fix.
        """
        ranks = len(world.group().active)
        shards.require_enough(len(weights), ranks, noun, otherwise)
        return shards.partition(weights, ranks)

    def divide_loader(self, loader: DataLoader[Any], purpose: Literal["training", "evaluation"]) -> None:
        """A collective. Cut every pass over this loader to this rank's share, for a library that counts its steps."""
        if self._job.loaders and self._job.state.distributed:
            self._job.loaders.divide(loader, purpose)

    def compare_data(self, name: str, rows: Any, dataset: Any) -> None:
        """A collective, for a dataset that differs between ranks. It raises if they have some of its rows in common.

        `rows` is an array, or a list with a `fingerprint` of each episode.
        """
        if self._job.ranks and self._job.state.distributed:
            self._job.ranks.overlaps.compare(name, rows, dataset)

    def play(self, env: object, count: int, play: Callable[[int], list[T]]) -> list[T]:
        """A collective. The results of `count` evaluation episodes, of which `play(n)` plays this rank's share.

        A result is an episode's return, or a tuple that starts with it.
        """
        alike: Any = self._job.seeds.alike_envs if self._job.seeds else WeakIdKeyDictionary()
        return shared_episodes(world.group(), env, count, play, self._job.state.options.shard, alike)

    def rank_seed(self, seed: Any) -> Any:
        """What a seed that the script gives should be on this rank, for a generator that hvdrl cannot reach."""
        seeds = self._seeds()
        return seeds.for_rank(seed) if seeds else seed

    def fresh_seed(self, owner: object) -> int | None:
        """Call it before `owner` collects or samples. Once in a training it gives a seed, to differ from rank 0."""
        if self._job.trainings:
            self._job.trainings.experience(collects=True)
        seeds = self._seeds()
        return seeds.fresh(owner) if seeds else None

    def _seeds(self) -> Seeds | None:
        if self._job.trainings:
            self._job.trainings.refresh()
        return self._job.seeds

    def reach_workers(self, kind: type, call: Callable[[Any, Any], Any]) -> None:
        """Let hvdrl save the environments in a vector environment's processes, and keep them to one model.

        `call(envs, name)` calls each environment's method of that name. It returns their results, or None if they
        cannot be asked now.
        """
        self._job.workers.add_kind(kind, call)


class Work(_Part):
    """How much of the configured work falls to this rank?"""

    @property
    def splits(self) -> bool:
        """Whether the ranks divide one process's training among them."""
        return self._job.budget.splits

    def share(self, count: int) -> int:
        """This rank's part of a count under `batch="split"`, and else all of it. The parts add up to the count."""
        return self._job.budget.share(count)

    def part(self, count: int) -> range:
        """Which of so many things, such as environments, that share is."""
        return self._job.budget.part(count)

    def batch_size(self, configured: int) -> int:
        """How many samples this rank takes for a step, where one process would take `configured`.

        Where the ranks' shares differ, their gradients count by them from here on.
        """
        return self._job.budget.batch(configured)

    def minibatches(
        self, rows: Sequence[Any], size: int, merge_last: bool = False
    ) -> Iterator[Sequence[Any]]:
        """A collective. Cut this rank's `rows` into its parts of the minibatches that all ranks' rows make.

        With `merge_last`, a last minibatch that is too small joins the one before.
        """
        group = world.group()
        held = list(group.gather("divide a rollout", len(rows)).values())
        whole, rest = divmod(sum(held), size := min(size, sum(held)))
        sizes = [size] * (whole - 1) + ([size + rest] if merge_last or not rest else [size, rest])
        start = 0
        for count, own in zip(
            sizes, budget.minibatches(held, sizes)[:, group.position].tolist(), strict=True
        ):
            self._job.budget.weigh(own, count)
            yield rows[start : start + own] if own else rows[:1]
            start += own

    def samples(self, batch: T) -> T:
        """Pass each batch through this before its update, so that `check_conformance` can give it to one process."""
        return samples_hooks[0](batch) if samples_hooks else batch

    def updating(self) -> AbstractContextManager[None]:
        """Around an update that all ranks make. Under `batch="split"`, batch norm then always sees the whole batch."""
        return (
            self._job.ranks.batches.inside("updating") if self._job.ranks and self.splits else nullcontext()
        )

    def joined(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call it. Under `batch="split"`, each `mean`, `std` and `var` of a tensor or its rows is the whole batch's.

        Each of those is a collective. This method can be given to `Patches.wrap`.
        """
        with self._job.ranks.batches.inside("joins") if self._job.ranks and self.splits else nullcontext():
            return function(*args, **kwargs)

    def normalised(self, x: Tensor, eps: float) -> Tensor:
        """A collective. `x` less the whole batch's mean, over its deviation. A batch of one stays as it is."""
        assert self._job.ranks is not None
        count, mean, var = self._job.ranks.batches.moments(x.reshape(-1), [0])
        scaled = (x - mean.to(x.dtype)) / ((var * count / (count - 1)).sqrt().to(x.dtype) + eps)
        return torch.where(count > 1, scaled, x)

    def averaged(self, values: Mapping[str, float]) -> dict[str, float]:
        """A collective. Figures of each rank's part of the batch, such as losses, as those of the whole."""
        weight = 1.0 if self._job.state.weight is None else self._job.state.weight
        ranks = world.group().gather("average the losses", (weight, dict(values))).values()
        found = {name: [(w, own[name]) for w, own in ranks if name in own] for name in values}
        return {
            name: values[name]
            if len({x for _, x in pairs}) == 1
            else sum(w * x for w, x in pairs) / len(pairs)
            for name, pairs in found.items()
        }

    def whole_batch(
        self, configured: int, algorithm: str, reason: str = "whose batches hvdrl cannot divide"
    ) -> None:
        """Report a batch that cannot be divided. It refuses `batch="split"`, with that reason."""
        self._job.budget.whole_batch(configured, algorithm, reason)

    def defer_batch_report(self) -> Callable[[int, str], None]:
        """For a step of several batches. Report their total, and a remark, through the function that is returned."""
        self._job.budget.announces = False
        return self._job.budget.announce

    def sooner(self, on_policy: bool = False, collects: bool = False) -> Sooner:
        """Open it around a training, and scale through it all that the library counts in steps.

        If the training `collects` from environments, `batch="split"` shares out those steps through it too.
        """
        own, state = self._job.pace, self._job.state
        rates = pace.Rates(pace.rate_factor(state.options, own.factor, on_policy), state.turns)
        return Sooner(own, rates, state.size if collects and self.splits else 1)

    def cannot_scale(self, library: str) -> None:
        """Report a training that the adapter does not scale. `sooner` refuses it, unless the script scales it."""
        self._job.pace.library = library

    def rollouts(self) -> Rollouts | None:
        """For an on-policy training. It is None unless `rollout_quorum` is set and there are other ranks."""
        job, share = self._job, self._job.state.options.rollout_quorum
        if not (share and job.world and job.engine and self._job.state.distributed):
            return None
        job.budget.cuts_rollouts = True
        return Rollouts(job.world.quorum, job.state, share, job.group.size)


class Record(_Part):
    """What goes into the run and the start summary?"""

    def count_samples(self, count: int) -> None:
        """Add to the samples that this rank has trained on."""
        self._job.state.samples += count

    def count_env_steps(self, count: int) -> None:
        """Add to the steps that this rank's environments have taken."""
        self._job.reports.episodes.steps += count

    def count_episode(self, episode_return: float, length: float) -> None:
        """Add an episode that has ended on this rank. The run gets the means over all ranks."""
        self._job.reports.episodes.add(episode_return, length)

    def note(self, topic: str, text: str) -> None:
        """Add a line to the start summary."""
        self._job.state.note(topic, text)

    def record_as(
        self,
        model: Any,
        step: Callable[[Any], int] | None = None,
        save: Callable[[Any, str], object] | None = None,
        suffix: str = "",
    ) -> None:
        """Say which model the records from now on are of. A job with several gives each a child run.

        `step(model)` is where the library's curves stand, so that hvdrl's own share their axis. `keep_best` calls
        `save(model, path)`, on rank 0 alone, with a path that ends in `suffix`.
        """
        run = self._job.run
        before = run.training
        run.follow_model(Recorded(weakref.ref(model), type(model).__name__, step, save, suffix))
        if run.training is not before and run.training.number is None:
            self._job.budget.announce_again()

    def log_metrics(self, values: Mapping[Any, Any], step: int | None = None) -> None:
        """Record rank 0's numbers in the MLflow run. Nested names are joined by a slash."""
        self._job.run.metrics(values, step, forwarded=True)

    def log_params(self, values: Mapping[Any, Any]) -> None:
        """Record rank 0's settings in the MLflow run. Nested names are joined by a dot."""
        self._job.run.params(values, again=True)

    def log_dataset(self, dataset: Any, contents: Callable[[Any], Any]) -> None:
        """Record a fingerprint of `contents(dataset)`, which is called only where there is a run."""
        self._job.reports.provenance.add_data(contents, dataset)

    def log_file(self, name: str, save: Callable[[str], object]) -> None:
        """Have rank 0 call `save` with a path, and store that file in the MLflow run under this name."""
        with self._job.suspended():
            self._job.run.artifact(name, save)

    def use_mlflow_run(self, tracking_uri: str, run_id: str) -> None:
        """Record into a run that the library has opened, instead of into one of hvdrl's own."""
        if isinstance(run := self._job.run, SpooledRun):
            run.destination = partial(Destination, tracking_uri, run_id, None, None)
            run.follow()


class Disk(_Part):
    """Where do files and checkpoints go?"""

    def path_for_writing(self, path: Any) -> Any:
        """Where this rank writes the script's `path`, for compiled code. Python's own writes need no such call."""
        return self._real(path, "lend")

    def path_for_reading(self, path: Any) -> Any:
        """Where such code finds what the script has saved to `path`."""
        return self._real(path, "lent")

    def note_rank_known(self) -> None:
        """The script has learned its rank from the library, so a file that only this rank writes is its own."""
        asked.number = True

    def _real(self, path: Any, use: Use) -> Any:
        return Paths(self._job.files.view).call(path, use, lambda real: real) if self._job.files else path

    def loop(self) -> AbstractContextManager[Loop]:
        """A collective, around a training loop. The `Loop` resumes it and saves it, if the job has checkpoints."""
        return self._job.checkpoints.loop()

    def keep_log(self, path: str) -> None:
        """A worker has started this rank's own text file anew, and appends to it. A resumed loop puts its rows back."""
        if self._job.group.rank:
            scope.declared.add(os.path.abspath(path))
        self._job.checkpoints.writes.of_workers.add(os.path.abspath(path))

    def know_replay(self, kind: type, make: Callable[[Any], Replay]) -> None:
        """Say how to save a buffer of this class, where a loop of the script's own fills one."""
        self._job.checkpoints.declared.replays[kind] = make

    def is_on_all_ranks(self, data: Any) -> bool:
        """Whether all ranks have come here with the same data. A rank may call it alone."""
        if not (self._job.world and self._job.state.distributed):
            return False
        return self._job.world.lockstep.all_offer("compare what was loaded", str(fingerprint(data)))

    def gather_for_saving(self, own: Callable[[], T]) -> list[T] | None:
        """For a library's own save of what each rank holds a part of. It is None unless all ranks make that save.

        Otherwise rank 0 gets each rank's `own()`, and the others an empty list. A rank may call it alone.
        """
        connection, what = self._job.world, "save what all ranks hold"
        if not (connection and self._job.state.distributed):
            return None
        group = connection.lockstep
        if not group.all_offer(what):
            warn(
                "Only this rank has saved its buffer, so the file lacks the others'. Have all ranks make that call."
            )
            return None
        data = pickle.dumps(own(), 5) if group.rank else b""
        parts: list[list[bytes]] = []
        for start in range(0, max(group.gather(what, len(data)).values()), _ROUND_BYTES):
            found = group.gather(what, data[start : start + _ROUND_BYTES])
            parts += [list(found.values())[1:]] * (group.rank == 0)
        return (
            []
            if group.rank
            else [own(), *(pickle.loads(b"".join(each)) for each in zip(*parts, strict=True))]
        )

    def claim_checkpoint_options(self) -> None:
        """For a library that cannot resume, but whose own files follow `checkpoint_every` and `keep_last`."""
        self._job.checkpoints.claim_for_library_files()
