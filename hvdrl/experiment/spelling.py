"""Turns a setting into the words that a script's parser expects."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from hvdrl.experiment.grid import SEED, Grid, Point
from hvdrl.intercept.parsers import Flag, Parser
from hvdrl.options import SWITCH

_SEED_NAMES = (SEED, "random_seed", "rng_seed", "manual_seed")


class Spelling(NamedTuple):
    """The flag for each of a grid's names. A script that takes no seed has none for that."""

    flags: dict[str, Flag]

    @classmethod
    def of(cls, grid: Grid, parser: Parser, seed_flag: str | None) -> "Spelling":
        """Raises `ValueError` for a name or a value that the script would reject."""
        flags = {}
        for name, values in grid.axes.items():
            if name != SEED or seed_flag:
                flags[name] = _require(parser, seed_flag or name if name == SEED else name)
            elif found := _seed_flag(parser.flags):
                flags[name] = found
            for value in values if name in flags else ():
                _words(flags[name], value)
        return cls(flags)

    def arguments(self, given: Sequence[str], point: Point) -> list[str]:
        """The script's own arguments, with the point's added where they win over those."""
        end = given.index("--") if "--" in given else len(given)
        words = [[word] for word in given] + [[]]
        for name, flag in reversed(self.flags.items()):
            words[end if flag.place is None else flag.place][:0] = _words(flag, point[name])
        return [word for each in words for word in each]


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def _find(flags: Sequence[Flag], name: str) -> Flag | None:
    """By the flag, or else by the variable that it sets."""
    exact = [flag for flag in flags if flag.word.lstrip("-") == name.lstrip("-")]
    alike = [flag for flag in flags if _plain(flag.word) == _plain(name)]
    return next(
        iter(exact or alike or [flag for flag in flags if _plain(name) in map(_plain, flag.names)]), None
    )


def _seed_flag(flags: Sequence[Flag]) -> Flag | None:
    if found := next(filter(None, (_find(flags, name) for name in _SEED_NAMES)), None):
        return found
    nested = [flag for flag in flags if re.search(r"\.seed$", flag.word)]
    if len(nested) > 1:
        raise ValueError(
            f"The script takes several seeds: {', '.join(flag.word for flag in nested)}. Name one with --seed-flag."
        )
    return next(iter(nested), None)


def _require(parser: Parser, name: str) -> Flag:
    if found := _find(parser.flags, name):
        return found
    if parser.kind == "hydra" and name.startswith("+"):
        return parser.flags[0]._replace(word=name)
    if parser.kind == "unknown":
        return Flag(f"--{name.lstrip('-')}", [], "words")
    if parser.kind == "none":
        raise ValueError(
            f"The script reads no arguments before it trains, so --grid {name}= would change nothing. "
            f"Give it a flag --{name}, as with argparse."
        )
    known = sorted({flag.word.lstrip("-") for flag in parser.flags})
    near = [word for word in known if word.endswith(f".{name}")] or difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {near[0]}?" if near else f"It has: {', '.join(known[:40])}."
    raise ValueError(f"The script has no setting {name!r}. {hint}")


def _words(flag: Flag, value: str) -> list[str]:
    if flag.choices and flag.form != "words" and value not in flag.choices:
        raise ValueError(
            f"The script's {flag.word} does not take {value!r}. It takes: {', '.join(flag.choices)}."
        )
    if flag.form == "switch":
        try:
            return [word for word in [flag.switches[SWITCH.parse(value.lower())]] if word]
        except KeyError:
            raise ValueError(
                f"The script's {flag.word} is a switch, so it takes true or false, not {value!r}."
            ) from None
    if flag.form == "override":
        bare = re.fullmatch(r"[\w.+/:@ -]+|[\[{].*[\]}]", value, re.ASCII)
        escaped = re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\" * bool(found[2]) + found[2], value)
        return [f"{flag.word}={value}" if bare else f"{flag.word}='{escaped}'"]
    if flag.form == "several":
        return [flag.word, *re.findall(r"[^\s,]+", value.strip("[]()"))]
    if flag.form == "positional":
        return [value]
    # Joined, a value that starts with a dash is not taken for a flag.
    return (
        [f"{flag.word}={value}"] if flag.form == "one" and flag.word.startswith("--") else [flag.word, value]
    )
