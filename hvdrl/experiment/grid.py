"""A sweep's settings and seeds, and the trials that they make."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hvdrl.base.credentials import distinct_value, without_credentials

SEED = "seed"
_MOST_TRIALS = 100_000
_LONGEST_NAME = 120
_NAME = r"\+{0,2}\w[\w./@-]*"
# A quote opens only where a value or an item starts, so that the one in `it's` is a letter.
_TOKEN = re.compile(r"""(?<![^\s,;:=\[({])("[^"]*"|'[^']*')|.""", re.DOTALL)
_GROUPED_DIGITS = re.compile(r"(?<![^\s,;=])(0|[1-9]\d{0,2}),0\d+(?![^\s,;])")

Point = dict[str, str]
"""One value for each name."""


class Grid(NamedTuple):
    """The values by name. The seeds, if there are any, come last."""

    axes: dict[str, list[str]]

    @classmethod
    def parse(cls, entries: Sequence[str], seeds: str | None) -> "Grid":
        """From the texts of `--grid` and `--seeds`."""
        axes: dict[str, list[str]] = {}
        for name, values in (axis for entry in entries for axis in _axes(entry)):
            if any(name.replace("-", "_") == known.replace("-", "_") for known in axes):
                raise ValueError(f"--grid has {name} twice. List all of its values in one.")
            axes[name] = _checked(name, values)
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

    def shown(self) -> "Grid":
        """With a digest in place of each secret. Only the script gets the real values."""
        return Grid({name: [distinct_value(name, v) for v in values] for name, values in self.axes.items()})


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


def _axes(entry: str) -> Iterator[tuple[str, list[str]]]:
    """`b=3` among the values starts another setting, unless they are all of that kind, as in `set=a=1,a=2`."""
    name, equals, text = (part.strip() for part in entry.partition("="))
    if not equals or not re.fullmatch(_NAME, name := name.lstrip("-")):
        shown = without_credentials(entry)
        raise ValueError(f"--grid {shown!r} is not a name and its values. Write it as lr=1e-4,3e-4.")
    values: list[str] = []
    for item in _items(name, text):
        another = re.fullmatch(rf"({_NAME})\s*=\s*([^=].*)", item, re.DOTALL)
        if another and values and "=" not in values[0]:
            yield name, values
            name, values = another[1], [another[2]]
        elif (joined := re.match(rf"[^\s=\"'\[({{-][^\s=]*\s+({_NAME})=", item)) is None:
            values.append(item)
        else:
            raise ValueError(
                f"--grid {name}= has {joined[1]}= inside a value. Give that setting a --grid of its own, or put the "
                "value in quotes."
            )
    yield name, values


def _items(name: str, text: str) -> list[str]:
    """Commas and semicolons part them, except in quotes or brackets."""
    cuts, depth = [-1], 0
    for token in _TOKEN.finditer(text):
        depth = max(0, depth + (token[0] in "[({") - (token[0] in "])}"))
        if not depth and token[0] in ",;":
            cuts.append(token.start())
    if depth:
        raise ValueError(
            f"--grid {name}= has a bracket that is not closed. If it is meant, put the value in quotes."
        )
    items = [text[start + 1 : end] for start, end in itertools.pairwise([*cuts, len(text)])]
    for (before, after), cut in zip(itertools.pairwise(items), cuts[1:], strict=True):
        _refuse_grouped_digits(
            f"--grid {name}=", f"{before.rpartition('=')[2]}{text[cut]}{after}", whole=True
        )
    if re.fullmatch(r"\s*-?\d+,\d+(\s*;\s*-?\d+(,\d+)?)+[\s;]*", text):
        raise ValueError(
            f"--grid {name}= has both commas and semicolons between numbers. Write a fraction with a point, as in 0.5."
        )
    return [item for item in map(str.strip, items) if item]


def _refuse_grouped_digits(where: str, text: str, whole: bool = False) -> None:
    if found := _GROUPED_DIGITS.fullmatch(text.strip()) if whole else _GROUPED_DIGITS.search(text):
        raise ValueError(
            f"{where} has {found[0]}, which could be one number or two. Write a number without a comma, as in 1000 or "
            "0.001, or put a space after a comma that parts two."
        )


def _checked(name: str, found: list[str]) -> list[str]:
    values = [value[1:-1] if re.fullmatch(r"\".*\"|'.*'", value) else value for value in found]
    if not values:
        raise ValueError(f"--grid {name}= has no values. Write them as {name}=a,b.")
    if twice := [value for value, count in Counter(values).items() if count > 1]:
        shown = distinct_value(name, twice[0])
        raise ValueError(f"--grid has {name}={shown} twice. For several runs of a setting, use --seeds.")
    return values


def _seeds(text: str) -> list[str]:
    """One number is a count. A list, or a range with both its ends, gives the seeds themselves."""
    _refuse_grouped_digits("--seeds", text)
    text = re.sub(r"\s*(-|\.\.)\s*", "-", text.strip())
    parts = [f"0-{int(text) - 1}"] if text.isdecimal() else re.findall(r"[^\s,;]+", text)
    ranges = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part) for part in parts]
    spans = [range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0) for found in ranges]
    if not spans or not all(spans) or sum(map(len, spans)) > _MOST_TRIALS:
        raise ValueError(
            f"{text.rstrip(',')!r} gives no seeds. Write a count such as 5, or seeds such as 1,2,7 or 10-14."
        )
    return list(dict.fromkeys(str(seed) for span in spans for seed in span))
