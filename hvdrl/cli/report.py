"""`hvdrl report`."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from hvdrl.cli.flags import COUNT, ONCE

_FOR_SAVING = ("out", "title", "xlabel", "ylabel", "names", "size")


def _size(context: click.Context, flag: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*[x*,; ]\s*(\d*\.?\d+)\s*(in|cm|)\s*", text.lower())):
        raise click.BadParameter(
            f"{text!r} is not a width and a height. Write inches as 7x3, or write 18x8cm."
        )
    inch = 2.54 if found[3] == "cm" else 1
    return float(found[1]) / inch, float(found[2]) / inch


def _names(context: click.Context, flag: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    """The new name may hold `=` too, since the old one ends at the first that is not a setting's."""
    pairs = [
        re.fullmatch(r"((?:[^\s=]+=[^\s=]+ )*[^\s=]+=[^\s=]+|[^=]+)=(.+)", text.strip()) for text in given
    ]
    for text in (text for text, pair in zip(given, pairs, strict=True) if not pair):
        raise click.BadParameter(f"{text!r} is not an old name and a new one. Write it as iql='IQL (ours)'.")
    return {pair[1].strip(): pair[2].strip() for pair in pairs if pair}


@click.command()
@click.argument("sources", nargs=-1)
@click.option(
    "--metric", multiple=True, help="What to compare; min:NAME if less is better.  [default: each return]"
)
@click.option("--experiment", **ONCE, help="Take the runs of this MLflow experiment.")
@click.option(
    "--filter",
    multiple=True,
    callback=lambda context, flag, given: " and ".join(given),
    help="Take the runs that fit this MLflow search.",
)
@click.option("--group-by", multiple=True, help="A param whose values get rows.  [default: a sweep's grid]")
@click.option(
    "--tasks", **ONCE, help="A param, such as the environment, whose values count equally in each row."
)
@click.option("--reference", **ONCE, help="A CSV file with each task's scores that count as 0 and as 1.")
@click.option(
    "--against",
    type=click.Choice(["steps", "time"], case_sensitive=False),
    default="steps",
    show_default=True,
)
@click.option(
    "--last", type=COUNT, default=1, show_default=True, help="A score is the mean of so many last points."
)
@click.option(
    "--smooth", type=COUNT, default=1, show_default=True, help="A curve shows the mean of so many points."
)
@click.option("--title", help="The figures' title.")
@click.option("--xlabel", help="The label of the steps or seconds.")
@click.option("--ylabel", help="The label of the metric.")
@click.option(
    "--name", "names", multiple=True, callback=_names, help="OLD=NEW, for a row, a value or a task."
)
@click.option("--size", callback=_size, help="The figures' width and height in inches, as in 7x3.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "csv", "markdown", "latex"], case_sensitive=False),
    default="text",
    show_default=True,
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the files go.  [default: report in the sweep's folder, or hvdrl-report]",
)
def report(sources: tuple[str, ...], form: str, **flags: Any) -> None:
    """Compare runs in tables and figures. SOURCES are sweeps' folders, or runs' ids or names.

    Without any, it takes the latest sweep of this folder.
    """
    saving = {name: flags.pop(name) for name in _FOR_SAVING}
    show(sources, flags, form, **saving)


def show(sources: Sequence[str], choices: Mapping[str, Any], form: str = "text", **saving: Any) -> None:
    """The tables go to standard output, and all else to standard error."""
    from hvdrl.experiment.report import compare

    found = compare(*sources, **choices)
    print(found.text(form), end="", flush=True)
    notes = found.notes if form == "csv" else []
    print(*notes, "", sep="\n", file=sys.stderr)
    print(*found.publish(found.save(**saving)), sep="\n", file=sys.stderr)
