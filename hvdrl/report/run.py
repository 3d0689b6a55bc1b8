"""The job's MLflow run, as the training code sees it. No call waits for the tracking store."""

import os
import posixpath
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hvdrl.base.credentials import shown_value, without_credentials
from hvdrl.base.messages import log, warn
from hvdrl.base.state import JobState
from hvdrl.host import trial
from hvdrl.report import checkout
from hvdrl.report.names import PHASE, Keys, as_number, flatten
from hvdrl.report.sender import Sender
from hvdrl.report.sequence import Sequence
from hvdrl.report.spool import Record
from hvdrl.report.tracking_store import DEFAULT_URI, default_uri, stored_uri
from hvdrl.report.training import Model, Training

_HELD_MS = 5000
_EARLIEST = -(2**62)


class Destination(NamedTuple):
    """The tracking store, and the run or experiment in it."""

    uri: str
    run_id: str | None
    experiment_id: str | None
    experiment_name: str | None

    @classmethod
    def from_environment(cls) -> "Destination":
        names = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME")
        return cls(default_uri(), *(os.environ.get(n) for n in names))


class Run:
    """The run of a rank that records nothing."""

    name = ""

    def __init__(self, state: JobState) -> None:
        self.training = Training()
        """The one that records go to."""
        self.sequence = Sequence(state)
        self._state = state

    @property
    def opened(self) -> bool:
        return False

    def cancel(self) -> None:
        """Record nothing after all. Only for a run that has not opened."""

    def metrics(self, values: Mapping[Any, Any], step: int | None = None, forwarded: bool = False) -> None:
        """Numbers become metrics, and text becomes params. Without a step, each name counts its own.

        A metric that is `forwarded` from another logger is left out if the script sends it to MLflow itself.
        """

    def own_metrics(self, values: Mapping[Any, Any]) -> None:
        """hvdrl's figures, on the axis of the training's other curves."""

    def params(self, values: Mapping[Any, Any], again: bool = False) -> None:
        """A name keeps its first value. That is said, unless the caller is known to describe a training `again`."""

    def prepare(self) -> None:
        """Have the current training begin to record."""

    def tag(self, key: str, value: object) -> None: ...

    def artifact(self, name: str, save: Callable[[str], object], best: Record | None = None) -> None:
        """Call `save` with a path, and store the file or folder under that name."""

    def follow_model(self, model: Model) -> None:
        """Records from now on are of this model's training."""

    def look_for_new_training(self) -> None:
        """As an optimizer takes its first step, or a resumable loop begins."""

    def keep_records_in(self, folder: Path) -> None:
        """Where a later launch finds what this one could not send."""

    def continue_as(self, key: str, loop: int, name: str | None) -> None:
        """Be one run with the launches that had this loop of this job. Its name is None if they have not noted it."""

    def describe(self) -> str:
        return "off"

    def end(self, status: str, reason: str = "", seconds: float | None = None) -> None:
        """Wait at most that long for everything to be written. Only the first status counts."""


class SpooledRun(Run):
    """It opens at the first record, by when the script has chosen its tracking server and experiment."""

    def __init__(self, state: JobState, params: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(state)
        self.destination: Callable[[], Destination] = Destination.from_environment
        self.on_metric: Callable[[str, float, int], None] = lambda name, value, step: None
        self.on_training: Callable[[], None] = lambda: None
        """Called as a training after the job's first begins to record."""
        self.name = f"{Path(sys.argv[0] or 'python').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        self._job_params = params
        self._folder = os.getcwd()
        self._checkout = checkout.tags(sys.argv[0])  # Now: the user may edit or commit while data loads.
        self._began = _now()
        self._sender: Sender | None = None
        self._target: Destination | None = None
        self._family: list[Training] = []  # Those under the target.
        self._written: Training | None = None
        self._loops: list[Record] = []
        self._held: dict[str, Record] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._ended = self._cancelled = self._nameless = False
        self._spools = Path(found.files).with_name("mlflow") if (found := trial.current()) else None

    @property
    def opened(self) -> bool:
        return self._sender is not None

    def cancel(self) -> None:
        self._cancelled = self._ended = True

    def metrics(self, values: Mapping[Any, Any], step: int | None = None, forwarded: bool = False) -> None:
        for name, value in flatten(values, "/"):
            if isinstance(value, str):
                self.params({name: value})
            elif (number := as_number(value)) is None:
                self._warn_once(
                    name, f"The metric {name!r} is not one number, and is not logged. Log its mean."
                )
            else:
                at = self.training.next_steps[name] if step is None else self._place(name, int(step))
                self._metric(name, number, at, forwarded)
                self.on_metric(name, number, at)

    def own_metrics(self, values: Mapping[Any, Any]) -> None:
        self._follow_count()
        step = self.training.step(self._state.turns)
        for name, value in flatten(values, "/"):
            self._metric(name, float(value), step, False)
            self.on_metric(name, float(value), step)

    def claim(self, run_id: str, key: str, value: Any, step: int) -> None:
        """The script has sent this point to MLflow by itself."""
        if self._target and run_id == self._target.run_id and (number := as_number(value)) is not None:
            training = self.training
            if len(self._family) == 1:  # Otherwise the training's run is a child of the script's.
                training.claimed.add(key)
                self._held.pop(key, None)
            training.logged_step = max(training.logged_step or 0, step) or training.logged_step
            self.on_metric(key, number, step)

    def prepare(self) -> None:
        if not self._ended:
            self._open()

    def params(self, values: Mapping[Any, Any], again: bool = False) -> None:
        self._follow_count()
        texts = {name: shown_value(name, str(value)) for name, value in flatten(values, ".")}
        texts = {name: text.encode(errors="replace").decode() for name, text in texts.items()}
        if any(self.training.params.get(name, text) != text for name, text in texts.items()):
            self._begin_if_new(repeats=True)
        if texts:
            self.prepare()
        training = self.training
        for name, text in texts.items():
            if name not in training.params:
                training.params[name] = text
                self._append("param", key=training.param_keys(name), value=text)
            elif training.params[name] != text and not again:
                self._warn_once(name, f"MLflow takes each param once, so {name!r} keeps its first value.")

    def tag(self, key: str, value: object) -> None:
        self._append("tag", key=key, value=str(value))

    def artifact(self, name: str, save: Callable[[str], object], best: Record | None = None) -> None:
        if self._ended:
            return
        spool = self._open().spool
        path = spool.make_room() / posixpath.basename(name)
        save(str(path))
        if best and (earlier := self.training.best_path) and earlier.parent.exists():
            path.replace(earlier)  # The writer may have yet to send the last one.
            path.parent.rmdir()
            path = earlier
        if best:
            self.training.best_path = path
        self._append("artifact", name=name, path=os.path.relpath(path, spool.folder), best=best)

    def follow_model(self, model: Model) -> None:
        known = (
            t for t in (self.training, *self._family) if t.model and t.model.reference() is model.reference()
        )
        if found := next(known, None):
            self.training = found
        elif self.training.model:
            self.training = Training(self._state.turns)
        else:
            self._follow_nested_run()
        self.training.model = model
        self._follow_count()

    def look_for_new_training(self) -> None:
        if not self._begin_if_new() and self._state.steps <= 1:
            self._follow_nested_run()

    def keep_records_in(self, folder: Path) -> None:
        self._spools = folder

    def continue_as(self, key: str, loop: int, name: str | None) -> None:
        if not self.opened or self.training.number == 0:
            self.name, self._nameless = name or self.name, name is None
        self._loops.append({"key": key, "number": loop, "name": self._name()})
        if self._written is self.training:
            self.prepare()

    def describe(self) -> str:
        if self._cancelled:
            return super().describe()
        self._open()
        assert self._target is not None
        uri = f"{self._folder}/mlflow.db" if self._target.uri == DEFAULT_URI else self._target.uri
        nameless = self._nameless and not self._state.options.run_name
        name = self._target.run_id or ("of the earlier launch" if nameless else self._name())
        return f"run {name} in {without_credentials(uri)}"

    def follow(self) -> None:
        """The script has opened a run of its own, which is the job's run from now on."""
        if self._ended:
            return
        with self._lock:
            if self._target and self._written is self.training:
                if self._target.run_id is None and len(self._family) == 1:
                    self._release()
                    self._aim(self._destination(), moves=True)
                elif self._destination() != self._target:
                    self._begin()
            self._open()

    def end(self, status: str, reason: str = "", seconds: float | None = None) -> None:
        if self._cancelled:
            return
        with self._lock:
            if not self._ended:
                self._open()
                self._release()
                reached = {
                    str(each.number): {each.metric_keys(name): step for name, step in each.next_steps.items()}
                    for each in self._family
                }
                self._append(
                    "end", status=status, reason=without_credentials(reason), time=_now(), reached=reached
                )
            self._ended = True
        assert self._sender is not None
        self._sender.wait(seconds)

    def _name(self) -> str:
        return self._state.options.run_name or self.name

    def _destination(self) -> Destination:
        found, experiment = self.destination(), self._state.options.experiment
        return found._replace(experiment_id=None, experiment_name=experiment) if experiment else found

    def _begin(self) -> None:
        self.training = Training(self._state.turns)
        self.sequence.restart()

    def _begin_if_new(self, repeats: bool = False) -> bool:
        if self.training.model or not self.sequence.starts_another(repeats):
            return False
        if self.training.first_turn < self._state.turns - 1:  # Or else a run of the script's has begun it.
            log.debug("runs: a new model is taken to start another training")
            self._begin()
            self.prepare()
        return True

    def _follow_nested_run(self) -> None:
        if (
            self._target
            and self._target.run_id
            and self._destination().run_id not in (None, self._target.run_id)
        ):
            self._begin()

    def _follow_count(self) -> None:
        if self.training.follow_count():
            self._mark_phase(self.training.origin)

    def _place(self, name: str, step: int) -> int:
        if step + self.training.shifts.get(name, 0) + 1 < self.training.next_steps[name]:
            self._begin_if_new(repeats=True)
        self._follow_count()
        training, before = self.training, self.training.next_steps[name] - 1
        at, anew = training.place(name, step, self._state.steps)
        if anew:
            self._mark_phase(before, name)
        training.logged_step = max(training.logged_step or 0, at)
        return at

    def _mark_phase(self, step: int, curve: str = "") -> None:
        """Of one curve, or else of all."""
        self._metric(f"{PHASE}/{curve}".rstrip("/"), 1.0, step, False)

    def _metric(self, name: str, value: float, step: int, forwarded: bool) -> None:
        if self._ended:
            return
        self._open()
        assert self._target is not None
        training, is_first = self.training, name not in self.training.next_steps
        record: Record = {"key": training.metric_keys(name), "value": value, "step": step, "time": _now()}
        record["after"] = training.next_steps.get(name, _EARLIEST)
        training.next_steps[name] = max(step + 1, record["after"])
        if forwarded and record["key"] in training.claimed:
            return
        if record["key"] in self._held or _now() - next(iter(self._held.values()), record)["time"] > _HELD_MS:
            self._release()
        if forwarded and is_first and self._target.run_id:  # The script's next line may send it too.
            self._held[record["key"]] = record
        else:
            self._append("metric", **record)

    def _release(self) -> None:
        held, self._held = self._held, {}
        for record in held.values():
            assert self._sender is not None
            self._sender.append("metric", **record)

    def _append(self, kind: str, **fields: Any) -> None:
        if not self._ended:
            self._open().append(kind, **fields)

    def _open(self) -> Sender:
        """Tell the writer whatever it needs to know before the current training's next record."""
        with self._lock:
            sender = self._sender = self._sender or Sender(self._spools, self._folder, self._warn_once)
            training, before, is_new = self.training, self._written, self.training.number is None
            if before is not training:
                self._written = training
                self._release()
                if is_new and (target := self._destination()) != self._target:
                    self._family.clear()
                    self._aim(target, moves=False)
                if is_new:
                    training.number = len(self._family)
                    self._family.append(training)
                if len(self._family) > 1:
                    first = self._family[0].name
                    sender.append(
                        "training", number=training.number, name=training.name, first=first, time=_now()
                    )
            while self._loops:
                sender.append("loop", **self._loops.pop(0))
            if is_new:
                self.params(self._job_params())
                sender.append("packages")
                if before:
                    self.on_training()
            return sender

    def _aim(self, target: Destination, moves: bool) -> None:
        assert self._sender is not None
        options, keys = self._state.options, Keys()
        own = {keys(name): shown_value(name, value) for name, value in (options.tags or {}).items()}
        own |= found.tags if (found := trial.current()) else {}
        if (uri := stored_uri(target.uri)) != target.uri:
            self._sender.tell(target.uri)
        self._sender.append(
            "open",
            **target._replace(uri=uri)._asdict(),
            name=self._name(),
            tags={"mlflow.source.name": sys.argv[0], "mlflow.source.type": "LOCAL", **self._checkout},
            own_tags=own | ({"mlflow.runName": options.run_name} if options.run_name else {}),
            moves=moves,
            time=_now() if self._target else self._began,
        )
        self._target = target

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


def _now() -> int:
    return int(time.time() * 1000)
