"""`hvdrl bench`."""

import importlib
from importlib.util import find_spec
from pathlib import Path

import click

from hvdrl.install.target import require_horovod

# Each benchmark's function in `hvdrl.benchmarks`, and the libraries that it needs besides Horovod.
_BENCHMARKS = {
    "d3rlpy": ("speed.d3rlpy", ["d3rlpy"]),
    "actor-critic": ("speed.actor_critic", []),
    "scaling": ("scaling.run", ["d3rlpy"]),
    "overhead": ("overhead.run", []),
    "scale": ("scale.run", ["d3rlpy"]),
    "prefetch": ("prefetch.run", ["d3rlpy"]),
    "split": ("split.run", ["d3rlpy"]),
    "online": ("online.run", ["stable_baselines3"]),
    "online-learning": ("online.run_learning", ["stable_baselines3"]),
    "network": ("network.run", []),
    "projection": ("cost_model.run", []),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_BENCHMARKS)))
@click.option("-np", "--num-proc", "ranks", type=click.IntRange(min=2), default=2, show_default=True)
@click.option(
    "--rounds", type=click.IntRange(min=1), default=20, show_default=True, help="Of each contender."
)
@click.option(
    "--plots", type=click.Path(file_okay=False, path_type=Path), help="Draw plots into this folder."
)
def bench(names: tuple[str, ...], ranks: int, rounds: int, plots: Path | None) -> None:
    """Measure hvdrl on this machine. Without names: beside DDP, Horovod and plain processes.

    Only scaling and prefetch use GPUs.
    """
    names = names or (("d3rlpy", "actor-critic") if find_spec("d3rlpy") else ("actor-critic",))
    require_horovod()
    needed = {library for name in names for library in _BENCHMARKS[name][1]} | (
        {"matplotlib"} if plots else set()
    )
    if missing := sorted(library for library in needed if find_spec(library) is None):
        raise click.ClickException(
            f"These benchmarks need more libraries. Run: pip install {' '.join(missing)}"
        )
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
    for name in names:
        module, _, function = _BENCHMARKS[name][0].partition(".")
        click.echo(f"Running the {name} benchmark. Keep the machine otherwise idle.", err=True)
        getattr(importlib.import_module(f"hvdrl.benchmarks.{module}"), function)(ranks, rounds, plots)
