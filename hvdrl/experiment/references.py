"""Reference scores, which make the scores of different tasks comparable."""

import csv
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hvdrl.errors import HvdrlError

Given = Mapping[str, Sequence[float]] | str | os.PathLike[str]
_LOW, _HIGH = r"low|min|random|worst", r"high|max|expert|human|best"
_FORM = (
    "Each line has a task, the score that counts as 0 and the one that counts as 1, as in Hopper-v5,-20,3234."
)


def for_tasks(given: Given, tasks: Sequence[str]) -> dict[str, tuple[float, float]]:
    """The scores that become 0 and 1. Runs that are not parted into tasks have the one task with an empty name."""
    rows = (
        [[task, *map(str, ends)] for task, ends in given.items()]
        if isinstance(given, Mapping)
        else _read(given)
    )
    known: dict[str, tuple[float, float]] = {}
    for task, *cells in rows:
        ends = [number for number in map(_number, cells) if number is not None]
        if len(cells) != 2 or len(ends) != 2 or ends[0] == ends[1]:
            raise HvdrlError(f"The reference for {task!r} is not two different numbers. {_FORM}")
        if known.setdefault(task.casefold(), (ends[0], ends[1])) != tuple(ends):
            raise HvdrlError(f"The reference has {task!r} twice, with different scores. Keep one.")
    if list(tasks) == [""]:
        if len(known) != 1:
            raise HvdrlError(
                f"The reference has {len(known)} tasks. Name the param that holds them with --tasks."
            )
        return {"": next(iter(known.values()))}
    if missing := [task for task in tasks if task.casefold() not in known]:
        raise HvdrlError(f"The reference lacks {', '.join(missing)}. {_FORM}")
    return {task: known[task.casefold()] for task in tasks}


def _read(path: str | os.PathLike[str]) -> list[list[str]]:
    """With any of the usual separators. A header may name the columns, in any order."""
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise HvdrlError(f"The reference {path} cannot be read ({error.strerror}). {_FORM}") from None
    except UnicodeDecodeError:
        raise HvdrlError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    lines = [line.strip() for line in lines if line.strip(" \t,;") and not line.lstrip().startswith("#")]
    separator = next((sign for sign in "\t;," if lines and sign in lines[0]), " ")
    rows = [
        [cell.strip() for cell in row if cell.strip()]
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
    ]
    if not rows or any(_number(cell) is not None for cell in rows[0]):
        return rows
    header, *rows = rows
    ends = [
        [n for n, name in enumerate(header) if re.search(rf"(?i)(\b|_)({kind})", name)]
        for kind in (_LOW, _HIGH)
    ]
    if [len(places) for places in ends] != [1, 1] or any(len(row) != len(header) for row in rows):
        return rows
    task = min({*range(len(header))} - {*ends[0], *ends[1]}, default=0)
    return [[row[task], row[ends[0][0]], row[ends[1][0]]] for row in rows]


def _number(text: str) -> float | None:
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise HvdrlError(
            f"The reference has {text}, where the comma could part thousands or a fraction. Use a point."
        )
    try:
        number = float(text.replace(",", "" if re.search(r",.*\.", text) else "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
