"""trtpool keygen"""

import os
from pathlib import Path

import click
import zmq.auth


@click.command("keygen")
@click.argument("name", type=click.Path(path_type=Path))
def command(name: Path) -> None:
    """Make a CURVE key pair: NAME.key to hand out, and NAME.key_secret to keep.

    A pool needs one pair, and so does each client that connects over the network.
    """
    if taken := [path for suffix in (".key", ".key_secret") if (path := Path(f"{name}{suffix}")).exists()]:
        raise click.ClickException(f"{taken[0]} exists; delete it or choose another name")
    os.umask(0o077)
    try:
        name.parent.mkdir(parents=True, exist_ok=True)
        public, secret = zmq.auth.create_certificates(name.parent, name.name)
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from None
    Path(public).chmod(0o644)
    click.echo(f"public key: {public}\nsecret key: {secret}")
