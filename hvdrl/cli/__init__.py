"""The `hvdrl` command. Each subcommand has a module, which loads torch only once it runs."""

import json
import os
import sys

import click

from hvdrl.cli.bench import bench
from hvdrl.cli.doctor import doctor
from hvdrl.cli.install_horovod import install_horovod
from hvdrl.cli.report import report
from hvdrl.cli.run import run
from hvdrl.cli.sweep import sweep
from hvdrl.cli.ui import ui
from hvdrl.errors import HvdrlError
from hvdrl.host.trial import WORDS
from hvdrl.launcher import script


@click.group(commands=[bench, doctor, install_horovod, report, run, sweep, ui])
@click.version_option(package_name="hvdrl")
def commands() -> None:
    """Run existing PyTorch reinforcement-learning code on many GPUs or cores."""


def main() -> None:
    """The `hvdrl` command."""
    sys.argv += json.loads(os.environ.pop(WORDS, "[]"))
    try:
        result = commands(prog_name="hvdrl", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except HvdrlError as error:
        sys.exit(f"Error: {error}")
    except click.Abort:
        click.echo("hvdrl: Ctrl-C ended the command.", err=True)
        sys.exit(130)
    # Outside click, which would take the script's EOFError or Ctrl-C for its own.
    if isinstance(result, script.Script):
        script.run_here(result)
    else:
        sys.exit(result)
