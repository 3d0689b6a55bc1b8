"""A sweep's settings and seeds, and the trials that they make."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

SEED = "seed"
_MOST_TRIALS = 100_000
_LONGEST_NAME = 120
_VALUE = re.compile(r"""\s*("[^"]*"|'[^']*'|(?:\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|[^,;])*?)\s*(?:[,;]|\Z)""")

Point = dict[str, str]
"""One value for each name."""


class Grid(NamedTuple):
    """The values by name. The seeds, if there are any, come last."""

    axes: dict[str, list[str]]

    @classmethod
    def parse(cls, entries: Sequence[str], seeds: str | None) -> "Grid":
        """From the texts of `--grid` and `--seeds`."""
        axes: dict[str, list[str]] = {}
        for entry in entries:
            name, equals, values = (part.strip() for part in entry.partition("="))
            if not equals or not re.fullmatch(r"\+{0,2}\w[\w./@-]*", name := name.lstrip("-")):
                raise ValueError(f"--grid {entry!r} is not a name and its values. Write it as lr=1e-4,3e-4.")
            if any(name.replace("-", "_") == known.replace("-", "_") for known in axes):
                raise ValueError(f"--grid has {name} twice. List all of its values in one.")
            axes[name] = _values(name, values)
        if seeds is not None and SEED in axes:
            raise ValueError("--seeds and --grid seed= both give the seeds. Leave one out.")
        if seeds is not None or SEED in axes:
            axes[SEED] = _seeds(",".join(axes.pop(SEED)) + "," if seeds is None else seeds)
        if not axes:
            raise ValueError("There is nothing to sweep. Give --seeds 5, or --grid lr=1e-4,3e-4, or both.")
        if (count := math.prod(map(len, axes.values()))) > _MOST_TRIALS:
            raise ValueError(f"That makes {count:,} trials, and a sweep takes {_MOST_TRIALS:,} at most.")
        return cls(axes)

    def points(self) -> list[Point]:
        """Seed by seed, so that a part of a sweep has every setting. The first two differ in each setting."""
        names = sorted(self.axes, key=lambda name: name != SEED)
        rows = itertools.product(*(self.axes[name] for name in names))
        points = [{name: row[names.index(name)] for name in self.axes} for row in rows]
        other = {name: values[0 if name == SEED else -1] for name, values in self.axes.items()}
        if other != points[0]:
            points.insert(1, points.pop(points.index(other)))
        return points


def label(point: Point) -> str:
    """For people to read."""
    return " ".join(f"{name}={value}" for name, value in point.items())


def folder_name(point: Point) -> str:
    """It does not depend on the order of the flags. Different points never share one, even without letter case."""
    names = sorted(point, key=lambda name: (name == SEED, name))
    whole = ",".join(f"{name}={point[name]}" for name in names)
    plain = re.sub(r"[^a-z0-9_.,=+-]", "_", whole.lower())[:_LONGEST_NAME]
    if plain == whole and whole.count("=") == len(point):
        return whole
    return f"{plain}-{hashlib.sha256(repr(sorted(point.items())).encode()).hexdigest()[:8]}"


def _values(name: str, text: str) -> list[str]:
    """Commas and semicolons part them, except in quotes or brackets."""
    found = [value for value in _VALUE.findall(text) if value]
    values = [value[1:-1] if re.fullmatch(r"\".*\"|'.*'", value) else value for value in found]
    if not values:
        raise ValueError(f"--grid {name}= has no values. Write them as {name}=a,b.")
    if twice := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"--grid has {name}={twice[0]} twice. For several runs of a setting, use --seeds.")
    return values


def _seeds(text: str) -> list[str]:
    """One number is a count. A list, or a range with both its ends, gives the seeds themselves."""
    text = re.sub(r"\s*(-|\.\.)\s*", "-", text.strip())
    parts = [f"0-{int(text) - 1}"] if text.isdecimal() else re.findall(r"[^\s,;]+", text)
    ranges = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part) for part in parts]
    spans = [range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0) for found in ranges]
    if not spans or not all(spans) or sum(map(len, spans)) > _MOST_TRIALS:
        raise ValueError(
            f"{text.rstrip(',')!r} gives no seeds. Write a count such as 5, or seeds such as 1,2,7 or 10-14."
        )
    return list(dict.fromkeys(str(seed) for span in spans for seed in span))
