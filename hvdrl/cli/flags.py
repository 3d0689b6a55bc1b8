"""The flags that `hvdrl run` and `hvdrl sweep` share."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import click

from hvdrl.options import FIELDS, SWITCH, TAGS, Options, parse_arguments

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
_REPEATED: dict[str, Any] = {
    "multiple": True,
    "callback": lambda context, flag, given: "\n".join(given) or None,
}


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
        return command

    return add


def given_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` if they are not valid, alone or beside the environment's."""
    options = parse_arguments({name: value for name, value in flags.items() if value is not None})
    dataclasses.replace(Options.from_environment(), **options)
    return options


def require_script(script: str, is_module: bool) -> None:
    """Raise with the likely cause if there is no such file."""
    if not is_module and not os.path.exists(script):
        hint = "Leave out `python`." if script.startswith("python") else "For a module, use -m."
        raise click.UsageError(f"There is no script {script!r} in {os.getcwd()}. {hint}")
