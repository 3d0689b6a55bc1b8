"""`hvdrl doctor`."""

import json
import sys

import click

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a report for a bug ticket.")
def doctor(as_json: bool) -> None:
    """Check this machine, up to a real step on two ranks."""
    from hvdrl.doctor import checks

    findings = []
    for found in checks.findings():
        findings.append(found)
        if not as_json:
            click.echo(
                f"{click.style(found.status.ljust(8), _COLOURS[found.status])}{found.check:<15}{found.detail}"
            )
            if found.fix:
                click.echo(f"{'':<23}Fix: {found.fix}")
    healthy = all(found.status != "failed" for found in findings)
    if as_json:
        click.echo(
            json.dumps({"healthy": healthy, "findings": [found._asdict() for found in findings]}, indent=1)
        )
    sys.exit(0 if healthy else 1)
