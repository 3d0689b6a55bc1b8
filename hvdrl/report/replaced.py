"""In the writer: the points that earlier launches logged after their checkpoint give way to those of this launch.

Each record says after which step of its curve it comes, and a checkpoint restores that. Whatever the store has between
the two was abandoned. A database loses those points. A server has no call for that, so a tag lists them for the report.
"""

import csv
import io
import json
import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from hvdrl.report.spool import Record

Span = list[int]
"""The points that were logged before a time, from one step to another."""
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_LAST = 2**62


def spans(tags: Mapping[str, str], key: str) -> list[Span]:
    """Those points of a curve that a server still has, although they were replaced."""
    return list(json.loads(tags.get(_tag(key), "[]")))


def is_replaced(found: Sequence[Span], step: int, time: int) -> bool:
    """Whether the point lies in one of the spans."""
    return any(time < before and first <= step <= last for before, first, last in found)


class Earlier:
    """What one run held when this launch began, at the time `began`."""

    def __init__(self, client: Any, run_id: str, began: int, last_steps: Mapping[str, int]) -> None:
        self._client, self._run_id, self._began, self._last_steps = client, run_id, began, last_steps
        self._curves: dict[str, list[Any]] = {}
        self._removed: set[tuple[str, int, int, float]] = set()

    def make_way(self, records: Sequence[Record]) -> list[Record]:
        """Returns the records that the store lacks. An exact resume repeats most, and those stay as they are."""
        new, stale = [], dict[str, list[Span]]()
        for record in records:
            first, last = record["after" if "after" in record else "step"], record["step"]
            old = self._between(record["key"], first, last)
            if [(point.step, point.value) for point in old] != [(last, record["value"])]:
                new.append(record)
                if old:
                    _add(stale.setdefault(record["key"], []), [self._began, first, last])
        self._remove(stale)
        return new

    def cut(self, reached: Mapping[str, int]) -> None:
        """This launch has finished, with each curve ending before that step."""
        beyond = (key for key, step in reached.items() if self._between(key, step, _LAST))
        self._remove({key: [[self._began, reached[key], _LAST]] for key in beyond})

    def removed(self) -> str:
        """As CSV, or empty if there are none."""
        rows = [("'" * key.startswith("-") + key, *rest) for key, *rest in sorted(self._removed)]
        csv.writer(text := io.StringIO()).writerows([("metric", "step", "time", "value"), *rows])
        return text.getvalue() if rows else ""

    def _between(self, key: str, first: int, last: int) -> list[Any]:
        if first > self._last_steps.get(key, -math.inf):
            return []
        if key not in self._curves:
            gone = spans(self._client.get_run(self._run_id).data.tags, key)
            points = self._client.get_metric_history(self._run_id, key)
            kept = (
                p for p in points if p.timestamp < self._began and not is_replaced(gone, p.step, p.timestamp)
            )
            self._curves[key] = sorted(kept, key=_step)
        points = self._curves[key]
        return points[bisect_left(points, first, key=_step) : bisect_right(points, last, key=_step)]

    def _remove(self, stale: Mapping[str, list[Span]]) -> None:
        for key, found in stale.items():
            if self._client.tracking_uri.startswith(_DATABASES):
                _delete(self._client.tracking_uri, self._run_id, key, found)
            else:
                known = spans(self._client.get_run(self._run_id).data.tags, key)
                for span in found:
                    _add(known, span)
                self._client.set_tag(self._run_id, _tag(key), json.dumps(known))
            for _, first, last in found:
                self._removed |= {
                    (key, p.step, p.timestamp, p.value) for p in self._between(key, first, last)
                }


def _add(found: list[Span], span: Span) -> None:
    if found and found[-1][0] == span[0] and found[-1][1] <= span[1] <= found[-1][2] + 1:
        found[-1][2] = max(found[-1][2], span[2])
    else:
        found.append(span)


def _delete(uri: str, run_id: str, key: str, found: Sequence[Span]) -> None:
    import sqlalchemy as sql
    from mlflow.store.tracking.dbmodels.models import SqlLatestMetric, SqlMetric

    points, latest = SqlMetric.__table__, SqlLatestMetric.__table__
    own = points.c.run_uuid == run_id, points.c.key == key
    columns = [column.name for column in latest.c]
    newest = sql.select(*(points.c[name] for name in columns)).where(*own)
    with sql.create_engine(uri, poolclass=sql.NullPool).begin() as store:
        for before, first, last in found:
            store.execute(
                sql.delete(points).where(
                    *own, points.c.timestamp < before, points.c.step.between(first, last)
                )
            )
        store.execute(sql.delete(latest).where(latest.c.run_uuid == run_id, latest.c.key == key))
        newest = newest.order_by(points.c.step.desc(), points.c.timestamp.desc()).limit(1)
        store.execute(sql.insert(latest).from_select(columns, newest))


def _tag(key: str) -> str:
    return f"hvdrl.replaced.{zlib.crc32(key.encode()):08x}"


def _step(point: Any) -> int:
    return int(point.step)
