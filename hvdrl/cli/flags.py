"""The flags that `hvdrl run` and `hvdrl sweep` share."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from hvdrl.options import FIELDS, SWITCH, TAGS, TRUTH, Options, parse_arguments, seconds

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
_REPEATED: dict[str, Any] = {
    "multiple": True,
    "callback": lambda context, flag, given: "\n".join(given) or None,
}


def _only(context: click.Context, flag: click.Parameter, given: Sequence[str]) -> str | None:
    if len(set(given)) > 1:
        raise click.BadParameter(f"it is given as both {given[0]!r} and {given[-1]!r}, and takes one value.")
    return next(iter(given), None)


ONCE: dict[str, Any] = {"multiple": True, "callback": _only}
"""For a flag of which click would take the last, and drop the others unsaid."""


class Seconds(click.ParamType):
    """A number of seconds, or a time such as `2min`."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return (
                0
                if re.fullmatch(r"0+(\.0*)?\s*[a-z]*", text := str(value).strip().lower())
                else seconds(text)
            )
        except ValueError:
            self.fail(f"{value!r} is not a time. Write seconds, or a time such as 2min.", param, ctx)


class Command(click.Command):
    """Its switches also take a value, as in `--tracking false`. The words from the script on stay as they are."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            word: p for p in self.params if isinstance(p, click.Option) for word in p.opts + p.secondary_opts
        }
        own, rest = [], list(args)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            word, equals, value = (whole := rest.pop(0)).partition("=")
            option = options.get(word)
            if option is None or not option.is_flag:
                own += [whole, *(rest.pop(0) for _ in rest[: bool(option and not equals)])]
                continue
            if not equals and rest[1:] and rest[0].lower() in TRUTH and not os.path.isfile(rest[0]):
                equals, value = "=", rest.pop(0)
            if equals and value.lower() not in TRUTH:
                raise click.BadParameter(f"{value!r} is not true or false.", ctx, option)
            opposite = option.secondary_opts if word in option.opts else option.opts
            own += [word] if not equals or TRUTH[value.lower()] else opposite[:1]
        return super().parse_args(ctx, own + rest)


def job_options(but: Collection[str] = ()) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that adds a flag for each of the job's options."""

    def add(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, field in reversed(FIELDS.items()):
            flag, kind = name.replace("_", "-"), field.metadata["kind"]
            if kind is SWITCH:
                declaration, help = f"--{flag}/--no-{flag}", field.metadata["help"]
            else:
                declaration, help = f"--{flag}", f"{field.metadata['help']} Takes {kind.expected}."
            default = f"  [default: {field.default}]" * (field.default is not None)
            settings = _REPEATED if kind is TAGS else {"default": None}
            if name not in but:
                command = click.option(declaration, name, help=help + default, **settings)(command)
        help = (
            "Divide one process's training among the ranks, with the same settings. Short for --batch split."
        )
        return click.option("--split", is_flag=True, default=None, help=help)(command)

    return add


def given_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` if they are not valid, alone or beside the environment's."""
    flags = dict(flags)
    if flags.pop("split", None):
        if flags.get("batch") not in (None, "split"):
            raise ValueError(
                "--split is short for --batch split, so it contradicts that --batch. Leave one out."
            )
        flags["batch"] = "split"
    options = parse_arguments({name: value for name, value in flags.items() if value is not None})
    dataclasses.replace(Options.from_environment(), **options)
    return options


def require_script(script: str, is_module: bool) -> None:
    """Raise with the likely cause if there is no such file."""
    if not is_module and not os.path.exists(script):
        hint = "Leave out `python`." if script.startswith("python") else "For a module, use -m."
        raise click.UsageError(f"There is no script {script!r} in {os.getcwd()}. {hint}")
