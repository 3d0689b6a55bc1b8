"""In the writer: which MLflow run a record belongs in. A job with several trainings has a child run for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdrl.report.spool import Record

_JOB_TAG = "hvdrl.job"
_PARENT_TAG = "mlflow.parentRunId"
_SHARED_PARAMS = ("hvdrl.", "sweep.", "version.")


@dataclass
class Place:
    """One training's run."""

    run_id: str = ""
    """Empty until something is to be written, by when an earlier launch's run may have been found."""
    ours: bool = True
    """Whether hvdrl made the run, and not the script."""
    resumed: bool = False
    last_steps: dict[str, int] = field(default_factory=dict)
    """How far earlier launches got with each metric."""
    cut_short: bool = False
    """Whether the latest of those did not finish."""
    name: str = ""
    loops: list[Record] = field(default_factory=list)
    start: int = 0
    """Where in the spool its records begin."""


@dataclass
class Members:
    """The runs under one destination."""

    opening: Record
    places: dict[str, Place]
    current: str = "0"
    parent: str = ""
    children: int = 0
    """How many the parent has, with those of earlier launches."""


class Family:
    """A step that fails is tried again, so each notes a run that it has made before it goes on."""

    def __init__(self, client: Any, members: Members, on_resume: Callable[[str], None]) -> None:
        self._client, self._members, self._on_resume = client, members, on_resume
        self._opening = members.opening

    @property
    def place(self) -> Place:
        return self._members.places[self._members.current]

    @property
    def is_open(self) -> bool:
        """Whether the launch has yet to learn which run is its own."""
        return not (self.place.run_id or self.place.loops or self._members.parent)

    def run_id(self) -> str:
        """Of the current training's run, which is made now if need be."""
        place, parent = self.place, self._members.parent
        if not place.run_id:
            child = f"{place.name}-{self._members.children + 1}", None
            name, time = child if parent else (self._opening["name"], self._opening["time"])
            place.run_id = self._create(name, time, parent, place.loops)
            self._members.children += bool(parent)
        return place.run_id

    def label_scripts_run(self) -> None:
        """The options for the name and the tags hold for a run that the script has opened too."""
        for key, value in self._opening.get("own_tags", {}).items():
            self._client.set_tag(self._opening["run_id"], key, value)

    def join(self, loop: Record) -> bool:
        """Go on in the run that an earlier launch had for this loop. Returns whether the records so far must follow."""
        place, client = self.place, self._client
        if not place.ours and not place.loops:
            self._take_up(place, place.run_id)
        elif place.ours and not place.resumed and (found := self._find(loop)) not in (None, place.run_id):
            new = place.run_id
            if new:
                self.discard()
            self._take_up(place, str(found))
            place.loops.append(loop)
            return bool(new)
        elif place.ours:
            self._opening["name"] = loop.get("name") or self._opening["name"]
            if place.run_id:
                client.set_tag(place.run_id, *_tag(loop))
                if not self._members.parent and not place.resumed:
                    client.update_run(place.run_id, name=self._opening["name"])
        place.loops.append(loop)
        return False

    def adopt_first(self, name: str) -> bool:
        """A second training begins, so the first becomes a child. Returns whether its records must be sent again."""
        members, place, client = self._members, self.place, self._client
        if members.parent:
            return False
        run_id, place.name = self.run_id(), name
        if (
            not place.ours
        ):  # The script's run is the parent, and MLflow cannot take the first's metrics out of it.
            members.parent, place.ours, place.run_id = run_id, True, ""
            place.resumed, place.last_steps = False, {}
            if found := place.loops and self._find(place.loops[0]):
                self._take_up(place, found)
            return True
        run = client.get_run(run_id)
        members.parent = self._create(run.info.run_name, run.info.start_time, "", [])
        client.set_tag(run_id, _PARENT_TAG, members.parent)
        client.update_run(run_id, name=f"{name}-1")
        members.children = 1
        shared = [param for param in run.data.to_proto().params if param.key.startswith(_SHARED_PARAMS)]
        client.log_batch(members.parent, params=list(map(_param, shared)))
        return False

    def switch(self, record: Record, offset: int) -> None:
        members = self._members
        self._client.set_terminated(self.run_id(), "FINISHED", record["time"])
        members.current = str(record["number"])
        place = members.places.setdefault(members.current, Place(name=record["name"], start=offset))
        if place.run_id:
            self._client.update_run(place.run_id, status="RUNNING")

    def end(self, status: str, time: int) -> list[str]:
        """Returns the runs that the status is about. The script ends a run of its own, unless the job has failed."""
        parent = self._members.parent
        runs = [
            (self.run_id(), self.place.ours),
            *[(parent, parent != self._opening["run_id"])] * bool(parent),
        ]
        for run_id, ours in runs:
            if ours or status != "FINISHED":
                self._client.set_terminated(run_id, status, time)
        return [run_id for run_id, _ in runs]

    def discard(self) -> None:
        """A run that this launch has made, and whose records go to another."""
        if self.place.run_id and self._client.get_run(self.place.run_id).info.lifecycle_stage == "active":
            self._client.set_terminated(self.place.run_id)
            self._client.delete_run(self.place.run_id)

    def _take_up(self, place: Place, run_id: str) -> None:
        members, client = self._members, self._client
        run = client.get_run(run_id)
        parent = run.data.tags.get(_PARENT_TAG, "") if place.ours else ""
        if parent == self._opening.get("own_tags", {}).get(
            _PARENT_TAG
        ):  # A sweep's, which is none of this job's.
            parent = ""
        if members.parent and parent != members.parent:
            client.set_tag(run_id, _PARENT_TAG, members.parent)
        reopened = [run_id, *[parent] * bool(parent and not members.parent)]
        for each in reopened:
            client.update_run(each, status="RUNNING")
            self._on_resume(each)
            if place.ours:
                count = int(client.get_run(each).data.tags.get("hvdrl.resumes", 0))
                client.set_tag(each, "hvdrl.resumes", count + 1)
        if members.parent or parent:
            members.parent = members.parent or parent
            siblings = f"tags.`{_PARENT_TAG}` = '{members.parent}'"
            members.children = len(client.search_runs([run.info.experiment_id], siblings))
        for key, value in self._opening.get("own_tags", {}).items():
            client.set_tag(members.parent or run_id, key, value)
        place.run_id, place.resumed, place.cut_short = run_id, True, run.info.status != "FINISHED"
        place.last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def _find(self, loop: Record) -> str | None:
        terms = ["tags.`{}` = '{}'".format(*_tag(loop))]
        if self._opening["run_id"]:
            terms.append(f"tags.`{_PARENT_TAG}` = '{self._members.parent}'")
        found = self._client.search_runs([self._experiment()], " and ".join(terms), max_results=1)
        return found[0].info.run_id if found else None

    def _create(self, name: str, time: int | None, parent: str, loops: list[Record]) -> str:
        own = {
            key: value for key, value in self._opening.get("own_tags", {}).items() if key != "mlflow.runName"
        }
        tags = (
            self._opening["tags"] | own | dict(map(_tag, loops)) | ({_PARENT_TAG: parent} if parent else {})
        )
        return str(self._client.create_run(self._experiment(), time, tags, name).info.run_id)

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        client, name = self._client, self._opening["experiment_name"]
        if run_id := self._opening["run_id"]:
            return str(client.get_run(run_id).info.experiment_id)
        if name and client.get_experiment_by_name(name) is None:
            try:
                return str(client.create_experiment(name))
            except MlflowException:
                if client.get_experiment_by_name(name) is None:  # Or else another job has just made it.
                    raise
        return str(
            client.get_experiment_by_name(name).experiment_id if name else self._opening["experiment_id"] or 0
        )


def _tag(loop: Record) -> tuple[str, str]:
    number = int(loop["number"])
    return _JOB_TAG + f".{number}" * (number > 1), f"{int(loop['key'], 16):032x}"


def _param(message: Any) -> Any:
    from mlflow.entities import Param

    return Param.from_proto(message)
