"""`trtpool doctor`."""

import json
from dataclasses import asdict

import click

from trtpool.build.doctor import examine

_COLOURS = {"ok": "green", "failed": "red", "skipped": "yellow"}


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a list.")
def command(as_json: bool) -> None:
    """Check the driver, GPUs and libraries by running a tiny engine. Exits 1 if anything fails."""
    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            state = click.style(f"{finding.state:8}", fg=_COLOURS[finding.state])
            click.echo(f"{state}{finding.check:15}{finding.detail}")
            if finding.fix:
                click.echo(f"{'':23}{finding.fix}")
    if as_json:
        click.echo(json.dumps(list(map(asdict, findings)), indent=2))
    if any(finding.state == "failed" for finding in findings):
        raise click.exceptions.Exit(1)
