"""The `hvdrl` command. Each subcommand has a module, which imports what it needs when it runs."""

import click

from hvdrl.cli.install_horovod import install_horovod


@click.group(commands=[install_horovod])
@click.version_option(package_name="hvdrl")
def main() -> None:
    """Run existing PyTorch reinforcement-learning code on many GPUs or cores."""
