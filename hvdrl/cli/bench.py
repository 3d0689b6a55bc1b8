"""`hvdrl bench`."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from hvdrl.install.target import require_horovod

# Each benchmark's function in `hvdrl.benchmarks`, and the libraries that it needs besides Horovod.
_BENCHMARKS = {
    "d3rlpy": ("speed.d3rlpy", ["d3rlpy"]),
    "actor-critic": ("speed.actor_critic", []),
    "large": ("large.run", []),
    "sooner": ("sooner.run", ["d3rlpy", "stable_baselines3", "Box2D", "imageio", "mujoco", "pygame"]),
    "sweep": ("sweep.run", ["stable_baselines3"]),
    "start": ("sweep.run_start", ["stable_baselines3"]),
    "scaling": ("scaling.run", ["d3rlpy"]),
    "overhead": ("overhead.run", []),
    "files": ("files.run", []),
    "scale": ("scale.run", ["d3rlpy"]),
    "prefetch": ("prefetch.run", ["d3rlpy"]),
    "split": ("split.run", ["d3rlpy", "stable_baselines3", "ale_py", "cv2"]),
    "split-returns": ("split_returns.run", ["d3rlpy", "stable_baselines3"]),
    "checkpoints": ("checkpoints.run", []),
    "online": ("online.run", ["stable_baselines3"]),
    "online-learning": ("online.run_learning", ["stable_baselines3"]),
    "network": ("network.run", []),
    "projection": ("cost_model.run", []),
}


_ROUNDS = {"large": 8, "split": 5, "checkpoints": 3, "sooner": 5, "script": 2, "sweep": 2, "start": 5}


class _Names(click.Choice):
    """With --script, the words are the script's arguments."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return (
            value if ctx and isinstance(ctx.params.get("script"), str) else super().convert(value, param, ctx)
        )


@click.command()
@click.argument("names", nargs=-1, type=_Names(list(_BENCHMARKS)))
@click.option("-np", "--num-proc", "ranks", type=click.IntRange(min=2), default=2, show_default=True)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    help="Of each contender.  [default: 20, or 2 to 8 for the long ones]",
)
@click.option(
    "--plots", type=click.Path(file_okay=False, path_type=Path), help="Draw plots into this folder."
)
@click.option(
    "--script",
    type=click.Path(exists=True, dir_okay=False),
    is_eager=True,
    help="Time this script on 1, 2, 4 ... ranks, up to -np. Its arguments follow `--`.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=20,
    show_default=True,
    help="Of the script's training, in each round.",
)
def bench(
    names: tuple[str, ...],
    ranks: int,
    rounds: int | None,
    plots: Path | None,
    script: str | None,
    seconds: float,
) -> None:
    """Measure hvdrl on this machine. Without names: beside DDP, Horovod and plain processes.

    Only large, scaling, prefetch and a script use GPUs.
    """
    if script:
        if plots:
            raise click.UsageError("--script draws no plot. Leave out --plots.")
        require_horovod()
        timer = importlib.import_module("hvdrl.benchmarks.script")
        timer.run(script, list(names), ranks, rounds or _ROUNDS["script"], seconds)
        return
    names = names or (("d3rlpy", "actor-critic") if find_spec("d3rlpy") else ("actor-critic",))
    require_horovod()
    needed = {library for name in names for library in _BENCHMARKS[name][1]}
    if missing := sorted(library for library in needed if find_spec(library) is None):
        raise click.ClickException(
            f"These benchmarks need more libraries. Run: pip install {' '.join(missing)}"
        )
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
    for name in names:
        module, _, function = _BENCHMARKS[name][0].partition(".")
        click.echo(f"Running the {name} benchmark. Keep the machine otherwise idle.", err=True)
        getattr(importlib.import_module(f"hvdrl.benchmarks.{module}"), function)(
            ranks, rounds or _ROUNDS.get(name, 20), plots
        )
