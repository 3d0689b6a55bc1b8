"""`hvdrl report`."""

from pathlib import Path

import click

from hvdrl.cli.flags import COUNT


@click.command()
@click.argument("sources", nargs=-1)
@click.option("--metric", help="What to compare.  [default: the one that looks like a return]")
@click.option("--experiment", help="Take the runs of this MLflow experiment.")
@click.option("--filter", "terms", default="", help="Take the runs that fit this MLflow search.")
@click.option("--group-by", multiple=True, help="A param whose values get rows.  [default: a sweep's grid]")
@click.option("--tasks", help="A param, such as the environment, whose values are pooled in each row.")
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
def report(
    sources: tuple[str, ...],
    metric: str | None,
    experiment: str | None,
    terms: str,
    group_by: tuple[str, ...],
    tasks: str | None,
    against: str,
    last: int,
    form: str,
    out: Path | None,
) -> None:
    """Compare runs in a table and a plot. SOURCES are sweeps' folders, or runs' ids or names.

    Without any, it takes the latest sweep of this folder.
    """
    from hvdrl.experiment import report as reports
    from hvdrl.experiment.results import Request

    names = [name.strip() for given in group_by for name in given.split(",") if name.strip()]
    reports.report(
        reports.Choice(sources, experiment, terms), metric, Request(names, tasks, against, last), form, out
    )
