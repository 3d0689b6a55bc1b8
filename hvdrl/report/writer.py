"""The process that writes a spool to MLflow: `python -m hvdrl.report.writer FOLDER`.

It is a process, not a thread, so that MLflow touches neither the script's random streams nor its GIL,
and so that a run whose rank 0 was killed can still be marked KILLED.
"""

import json
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from hvdrl.report.credentials import without_credentials
from hvdrl.report.names import MAX_PARAM
from hvdrl.report.spool import Record, Spool, write_atomically
from hvdrl.report.tracking_store import limit_requests

_METRICS_PER_BATCH = 1000
_PARAMS_PER_BATCH = 100
_JOB_TAG = "hvdrl.job"


@dataclass
class Progress:
    """How much of the spool has reached the store."""

    uri: str = ""
    run_id: str = ""
    ours: bool = False
    """Whether hvdrl made the run, and not the script."""
    offset: int = 0
    replay_until: int = 0
    ended: bool = False
    resumed: bool = False
    last_steps: dict[str, int] = field(default_factory=dict)
    """How far earlier launches got with each metric. Steps that are done again are not logged again."""


class Writer:
    """Sends a spool's records to MLflow."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        saved = json.loads(spool.progress.read_text()) if spool.progress.exists() else {}
        self.progress = Progress(**saved)

    @property
    def _client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(self.progress.uri)

    def drain(self) -> None:
        """Write what has been spooled. After an error, the next call goes on from the same record."""
        while pending := list(islice(self._spool.read(self.progress.offset), _METRICS_PER_BATCH)):
            for kind, run in groupby(pending, key=lambda pair: pair[0]["kind"]):
                pairs = list(run)
                steps = [pairs] if kind in ("metric", "param") else [[pair] for pair in pairs]
                if not all(self._write(kind, [record for record, _ in step], step[-1][1]) for step in steps):
                    break

    def _write(self, kind: str, records: list[Record], offset: int) -> bool:
        """Returns False if reading must start again."""
        progress = self.progress
        rewind = False
        if kind == "metric":
            self._metrics(records)
        elif kind == "param":
            self._params(records)
        elif kind == "artifact":
            self._client.log_artifact(progress.run_id, str(self._spool.folder / records[0]["path"]))
        elif kind == "packages":
            self._packages()
        elif kind == "end":
            self._end(records[0])
        elif offset > progress.replay_until:
            rewind = self._open(records[0], offset)
        progress.offset = 0 if rewind else offset
        write_atomically(self._spool.progress, json.dumps(asdict(progress)))
        return not rewind

    def _open(self, record: Record, offset: int) -> bool:
        progress = self.progress
        # The script has opened a run after hvdrl did. The job moves there, with all that it has logged.
        moving = progress.ours and not progress.resumed
        if progress.ours and progress.resumed:
            self._client.set_terminated(progress.run_id)
        if moving:
            self._client.set_terminated(progress.run_id)
            self._client.delete_run(progress.run_id)
            progress.replay_until = offset
        progress.uri, progress.ours = record["uri"], False
        earlier = record["key"] and (record["run_id"] or self._find(record))
        progress.run_id = earlier or record["run_id"] or self._create(record)
        progress.resumed, progress.last_steps = bool(earlier), {}
        if earlier:
            self._client.update_run(earlier, status="RUNNING")
            latest = self._client.get_run(earlier).data.to_proto().metrics
            progress.last_steps = {metric.key: metric.step for metric in latest}
        progress.ours = not record["run_id"]
        return moving

    def _packages(self) -> None:
        lines = {f"{package.name}=={package.version}\n" for package in metadata.distributions()}
        self._client.log_text(self.progress.run_id, "".join(sorted(lines, key=str.lower)), "packages.txt")

    def _find(self, record: Record) -> str | None:
        key_is_ours = f"tags.`{_JOB_TAG}` = '{int(record['key'], 16):032x}'"
        found = self._client.search_runs([self._experiment(record)], key_is_ours, max_results=1)
        return found[0].info.run_id if found else None

    def _create(self, record: Record) -> str:
        tags = record["tags"] | ({_JOB_TAG: record["key"]} if record["key"] else {})
        run = self._client.create_run(self._experiment(record), record["time"], tags, record["name"])
        return str(run.info.run_id)

    def _experiment(self, record: Record) -> str:
        client = self._client
        experiment = record["experiment_id"] or "0"
        if name := record["experiment_name"]:
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        return str(experiment)

    def _metrics(self, records: list[Record]) -> None:
        from mlflow.entities import Metric

        last = self.progress.last_steps
        new = [r for r in records if r["key"] not in last or r["step"] > last[r["key"]]]
        metrics = [Metric(r["key"], r["value"], r["time"], r["step"]) for r in new]
        self._client.log_batch(self.progress.run_id, metrics=metrics)

    def _params(self, records: list[Record]) -> None:
        from mlflow.entities import Param

        client, run_id = self._client, self.progress.run_id
        written = client.get_run(run_id).data.params  # MLflow takes each key once.
        new = [(r["key"], r["value"]) for r in records if r["key"] not in written]
        for key, value in new:
            if len(value) > MAX_PARAM:
                client.log_text(run_id, value, f"params/{key.replace('/', '_')[:200]}.txt")
        for start in range(0, len(new), _PARAMS_PER_BATCH):
            batch = new[start : start + _PARAMS_PER_BATCH]
            client.log_batch(run_id, params=[Param(key, value[:MAX_PARAM]) for key, value in batch])

    def _end(self, record: Record) -> None:
        progress = self.progress
        if progress.ours or record["status"] != "FINISHED":  # The script ends a run of its own.
            self._client.set_terminated(progress.run_id, record["status"], record["time"])
        if record["reason"]:
            self._client.log_text(progress.run_id, record["reason"], "failure.txt")
        progress.ended = True


def main(folder: str, rank_pid: str = "") -> int:
    """Follow the spool for as long as the rank lives. Without a rank, write what is there."""
    if rank_pid:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    limit_requests()  # A dead server is asked again from the loop below.
    spool = Spool(Path(folder).absolute())
    earlier = spool.take_turn()
    if not spool.records.exists():
        return 0  # A later launch's writer has sent it.
    writer = Writer(spool)
    closed, seen, retry_at = False, 0, 0.0
    while True:
        # The pipe closes when an elastic rank replaces its process, which keeps its id.
        orphaned = str(os.getppid()) != rank_pid or bool(select.select([sys.stdin], [], [], 0)[0])
        for record, seen in spool.read(seen):  # noqa: B007, B020
            closed = closed or record["kind"] == "end"
        killed = orphaned and not closed
        if closed or killed or time.monotonic() >= retry_at:
            try:
                while earlier:
                    Writer(earlier[0]).drain()
                    shutil.rmtree(earlier.pop(0).folder)
                if killed:
                    spool.append("end", status="KILLED", reason="", time=int(time.time() * 1000))
                writer.drain()
            except Exception as error:
                problem = without_credentials(f"{type(error).__name__}: {error}")
                with suppress(OSError):
                    write_atomically(spool.problem, problem)
                if closed or killed:
                    print(problem, file=sys.stderr)
                    return 1
                retry_at = time.monotonic() + 15
            else:
                retry_at = time.monotonic() + 2  # Fewer, larger batches take less CPU from training.
        if writer.progress.ended:
            shutil.rmtree(spool.folder)
            return 0
        time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
