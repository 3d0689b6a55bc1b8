"""In the writer: turns a spool's records into calls of MLflow, and remembers how far it has got."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from itertools import groupby, islice, takewhile
from typing import Any

from hvdrl.report.family import Family, Members, Place
from hvdrl.report.names import MAX_PARAM
from hvdrl.report.replaced import Earlier
from hvdrl.report.spool import Record, Spool, write_atomically
from hvdrl.report.tracking_store import create_store, whole_uri
from hvdrl.report.uploads import Upload, Uploads

_METRICS_PER_BATCH = 1000
_PARAMS_PER_BATCH = 100
_FAILURE = "failure.txt"
_BEST = "hvdrl.best"
_TURNS = ("open", "loop", "training", "end")


@dataclass
class Progress:
    """How much of the spool has reached the store."""

    offset: int = 0
    members: Members | None = None
    again: list[int] = field(default_factory=list)
    """From where to where records have to be sent once more, because their training has got another run."""
    uploads: list[Upload] = field(default_factory=list)
    ended: bool = False

    @classmethod
    def read(cls, spool: Spool) -> "Progress":
        saved = json.loads(spool.progress.read_text()) if spool.progress.exists() else {}
        if "run_id" in saved:  # Of a release that had one run for each job.
            opening = next(record for record, _ in spool.read(0)) | {"uri": saved["uri"]}
            place = Place(*(saved[name] for name in ("run_id", "ours", "resumed", "last_steps")))
            return cls(saved["offset"], Members(opening, {"0": place}), ended=saved["ended"])
        if members := saved.get("members"):
            places = {number: Place(**place) for number, place in members["places"].items()}
            saved["members"] = Members(**members | {"places": places})
        return cls(**saved)


class Delivery:
    """After an error, the next call goes on from the same record."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self.progress = Progress.read(spool)
        self._uploads = Uploads(spool, self.progress.uploads)
        self._earlier: dict[str, Earlier] = {}

    @property
    def _client(self) -> Any:
        from mlflow import MlflowClient

        assert self.progress.members is not None
        create_store(uri := whole_uri(self.progress.members.opening["uri"]))
        return MlflowClient(uri)

    @property
    def _family(self) -> Family:
        assert self.progress.members is not None
        return Family(
            self._client, self.progress.members, lambda run_id: self._uploads.add(run_id, _FAILURE, "")
        )

    def drain(self, more_to_come: bool = False) -> None:
        """Write all that has been spooled but the artifacts."""
        progress = self.progress
        try:
            self._repeat()
            for records, offset in self._batches(progress.offset):
                if records[0]["kind"] not in _TURNS and not self._find_run() and more_to_come:
                    return
                self._write(records, offset)
                progress.offset = offset
                self._save()
                self._repeat()
        finally:
            self._save()

    def upload(self) -> None:
        while self.progress.uploads:
            self._uploads.send_one(self._client)
            self._save()

    def _find_run(self) -> bool:
        """If earlier launches had a loop, the records before this one's loop wait for it, which names their run."""
        if not self._spool.had_loop.exists() or not self._family.is_open:
            return True
        ahead = (record for record, _ in self._spool.read(self.progress.offset))
        turn = next((record for record in ahead if record["kind"] in _TURNS), None)
        if turn and turn["kind"] == "loop":
            self._family.join(turn)
        return turn is not None

    def _before(self, place: Place) -> Earlier:
        assert self.progress.members is not None
        if place.run_id not in self._earlier:
            began = self.progress.members.opening["time"]
            self._earlier[place.run_id] = Earlier(self._client, place.run_id, began, place.last_steps)
        return self._earlier[place.run_id]

    def _end(self, record: Record) -> None:
        members = self.progress.members
        assert members is not None
        for number, place in members.places.items():
            if place.resumed and place.ours and place.cut_short and record["status"] == "FINISHED":
                self._before(place).cut(record.get("reached", {}).get(number, {}))
        for run_id, earlier in self._earlier.items():
            if text := earlier.removed():
                self._uploads.add_text(run_id, f"replaced/{members.opening['time']}.csv", text)
        for run_id in self._family.end(record["status"], record["time"]):
            if record["reason"]:
                self._uploads.add_text(run_id, _FAILURE, record["reason"])
        self.progress.ended = True

    def _save(self) -> None:
        with suppress(OSError):  # The folder may have vanished, and the run should still end.
            write_atomically(self._spool.progress, json.dumps(asdict(self.progress)))

    def _batches(self, start: int, end: float = float("inf")) -> Iterator[tuple[list[Record], int]]:
        pairs = takewhile(lambda pair: pair[1] <= end, self._spool.read(start))
        for kind, run in groupby(pairs, key=lambda pair: pair[0]["kind"]):
            while batch := list(islice(run, _METRICS_PER_BATCH if kind in ("metric", "param") else 1)):
                yield [record for record, _ in batch], batch[-1][1]

    def _repeat(self) -> None:
        again = self.progress.again
        for records, offset in self._batches(*again) if again else ():
            self._send(records)
            again[0] = offset
        again.clear()

    def _write(self, records: list[Record], offset: int) -> None:
        record, progress = records[0], self.progress
        if record["kind"] == "open":
            self._open(record, offset)
        elif record["kind"] == "loop":
            self._join(record, offset)
        elif record["kind"] == "training":
            if self._family.adopt_first(record["first"]):
                progress.again[:] = self._family.place.start, offset
                self._repeat()
            self._family.switch(record, offset)
        elif record["kind"] == "end":
            self._end(record)
        else:
            self._send(records)

    def _join(self, loop: Record, offset: int) -> None:
        family = self._family
        before = family.place.run_id
        self._spool.note_loop()
        if family.join(loop):
            self._uploads.forget(before)
            self.progress.again[:] = family.place.start, offset

    def _open(self, record: Record, offset: int) -> None:
        """If the script opens a run after hvdrl did, the training moves there with all that it has logged."""
        progress = self.progress
        if (
            progress.members is None or progress.members.opening.get("at") != offset
        ):  # Or else this is a second try.
            start, loops = offset, []
            if family := progress.members and self._family:
                if record.get("moves", True) and family.place.ours and not family.place.resumed:
                    family.discard()
                    self._uploads.forget(family.place.run_id)
                    start, loops = family.place.start, family.place.loops
                elif family.place.run_id:
                    family.end("FINISHED", record["time"])
            if record.get("key"):  # The first release named the job in this record.
                loops = [{"key": record["key"], "number": 1}]
            place = Place(record["run_id"] or "", not record["run_id"], start=start)
            progress.members = Members(record | {"at": offset, "loops": loops}, {"0": place})
            progress.again[:] = start, offset
        if record["run_id"]:
            self._family.label_scripts_run()
        for loop in progress.members.opening["loops"]:
            self._family.join(loop)

    def _send(self, records: list[Record]) -> None:
        record, kind = records[0], records[0]["kind"]
        if kind == "metric":
            self._metrics(records)
        elif kind == "param":
            self._params(records)
        elif kind == "tag":
            self._client.set_tag(self._family.run_id(), record["key"], record["value"])
        elif kind == "artifact" and self._is_wanted(record):
            name = record.get("name") or posixpath.basename(record["path"])
            self._uploads.add(self._family.run_id(), name, record["path"])
        elif kind == "packages":
            lines = {f"{package.name}=={package.version}\n" for package in metadata.distributions()}
            self._uploads.add_text(
                self._family.run_id(), "packages.txt", "".join(sorted(lines, key=str.lower))
            )

    def _is_wanted(self, artifact: Record) -> bool:
        """A best model has to beat that of the earlier launches too."""
        if best := artifact.get("best"):
            client, run_id = self._client, self._family.run_id()
            tags = client.get_run(run_id).data.tags
            same = tags.get(f"{_BEST}.metric") == best["metric"] and f"{_BEST}.value" in tags
            if same and best["sign"] * best["value"] < best["sign"] * float(tags[f"{_BEST}.value"]):
                return False
            for name in ("value", "step", "metric"):
                client.set_tag(run_id, f"{_BEST}.{name}", best[name])
        return True

    def _metrics(self, records: list[Record]) -> None:
        from mlflow.entities import Metric

        family = self._family
        new = self._before(family.place).make_way(records) if family.place.resumed else records
        metrics = [Metric(r["key"], r["value"], r["time"], r["step"]) for r in new]
        self._client.log_batch(family.run_id(), metrics=metrics)

    def _params(self, records: list[Record]) -> None:
        from mlflow.entities import Param

        client, run_id = self._client, self._family.run_id()
        written = client.get_run(run_id).data.params  # MLflow takes each key once.
        new = list({r["key"]: r["value"] for r in reversed(records) if r["key"] not in written}.items())
        for key, value in new:
            if len(value) > MAX_PARAM:
                self._uploads.add_text(run_id, f"params/{key.replace('/', '_')[:200]}.txt", value)
        for start in range(0, len(new), _PARAMS_PER_BATCH):
            batch = new[start : start + _PARAMS_PER_BATCH]
            client.log_batch(run_id, params=[Param(key, value[:MAX_PARAM]) for key, value in batch])
