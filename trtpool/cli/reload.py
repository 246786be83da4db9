"""trtpool reload"""

import click

from trtpool import PoolClient


@click.command("reload")
@click.option("--address", help="The pool's ipc:// address.  [default: this user's private socket]")
def command(address: str | None) -> None:
    """Apply a changed config or model file. New workers are warm before the old ones drain."""
    with PoolClient(address) as client:
        client.reload()
        click.echo(f"reloaded: serving {', '.join(client.models())}")
