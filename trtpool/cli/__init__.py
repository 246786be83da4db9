"""The `trtpool` command. Each subcommand is the `command` of the module of its name."""

import importlib
import os
from typing import Any

import click

from trtpool import __version__
from trtpool.errors import PoolError

COMMANDS = [
    "serve",
    "status",
    "reload",
    "infer",
    "bench",
    "export",
    "build",
    "inspect",
    "cache",
    "doctor",
    "keygen",
]


class _Commands(click.Group):
    """Imports only the subcommand that is asked for, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"trtpool.cli.{name}").command if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects.
        except (PoolError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Serve TensorRT engines at the engine's own speed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Workers inherit it.
