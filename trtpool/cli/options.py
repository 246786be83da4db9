"""Options that several subcommands share."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from trtpool import PoolClient
    from trtpool.spec import ModelSpec

Shapes = dict[str, list[int]]

existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)


def connection[F: Callable[..., Any]](command: F) -> F:
    """Adds `address`, `key` and `server_key`, the arguments of PoolClient."""
    options = [
        click.option("--address", help="The pool's address.  [default: this user's private socket]"),
        click.option("--key", type=existing_file, help="This client's .key_secret file, for CURVE."),
        click.option("--server-key", type=existing_file, help="The pool's .key file, for CURVE."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def pool_and_model[F: Callable[..., Any]](command: F) -> F:
    """Adds `connection`, with `config` for `reach_pool` and `model` for `served_model`."""
    private = "Start a private pool instead of using a running one."
    config = click.option("-c", "--config", type=existing_file, help=private)
    model = click.option("-m", "--model", help="Needed only when the pool has several.")
    return config(model(connection(command)))


@contextmanager
def reach_pool(config: Path | None, address: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments of PoolClient: those given, or with `config` those of a private pool."""
    if config is None:
        yield address
        return
    if any(address.values()):
        raise click.UsageError("--config starts a pool of its own, so it takes no --address or keys")
    from trtpool import Pool

    with Pool(config) as pool:
        yield {"address": pool.address}


def choose_model[Model](models: Mapping[str, Model], name: str | None) -> Model:
    if name in models or (name is None and len(models) == 1):
        return models[name or next(iter(models))]
    raise click.BadParameter(f"choose one of {', '.join(models)}", param_hint="--model")


def served_model(client: "PoolClient", name: str | None) -> "ModelSpec":
    """Waits for a pool that is still loading, as a job would."""
    if not client.models():
        click.echo("Waiting for the pool to load its models", err=True)
    while not (models := client.models()):
        time.sleep(0.1)
    return choose_model(models, name)


def parse_shapes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Shapes:
    """trtexec's syntax, in which a name that has a colon may be quoted."""
    shapes = {}
    for item in (item for text in texts for item in text.split(",")):
        name, _, sizes = item.strip().rpartition(":")
        if not name or not all(size.isdecimal() for size in sizes.split("x")):
            raise click.BadParameter(f"{item!r} is not like input:8x3x224x224")
        shapes[name.strip("'")] = [int(size) for size in sizes.split("x")]
    return shapes
