"""Options that several subcommands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)


def connection(command: F) -> F:
    """Adds `address`, `key` and `server_key`, the arguments of PoolClient."""
    options = [
        click.option("--address", help="The pool's address.  [default: this user's private socket]"),
        click.option("--key", type=existing_file, help="This client's .key_secret file, for CURVE."),
        click.option("--server-key", type=existing_file, help="The pool's .key file, for CURVE."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
