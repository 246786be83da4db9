"""trtpool serve"""

import socket
from pathlib import Path
from typing import Any

import click
import msgpack

from trtpool import errors, protocol
from trtpool.channel import Channel
from trtpool.cli.options import existing_file
from trtpool.errors import PoolError


@click.command("serve")
@click.option("--config", "-c", type=existing_file, required=True, help="The pool's YAML file.")
@click.option("--owner", type=int, hidden=True, help="A socket to the script that started this as a `Pool`.")
def command(config: Path, owner: int | None) -> None:
    """Run a pool until SIGTERM or Ctrl-C. SIGHUP reloads the config."""
    if owner is not None:
        _serve_for(Channel(socket.socket(fileno=owner)), config)
        return
    from trtpool.supervisor.main import Supervisor

    Supervisor(config).run(lambda status: click.echo(_ready_line(status)))


def _ready_line(status: dict[str, Any]) -> str:
    devices = dict.fromkeys(
        "the CPU" if w["device"] == "cpu" else f"GPU {w['device']}" for w in status["workers"]
    )
    places = [*status["listen"], *(f"{kind} {where}" for kind, where in status["endpoints"].items())]
    return f"trtpool is ready: {', '.join(status['models'])} on {', '.join(devices)}, at {', '.join(places)}"


def _serve_for(owner: Channel, config: Path) -> None:
    """Report to the owner instead of the terminal, and shut down when it is gone."""
    from trtpool.supervisor.main import Supervisor

    def owner_left() -> None:
        pool.loop.forget(owner.fileno())
        pool.shut_down()

    try:
        pool = Supervisor(config, private=True)
        pool.loop.watch(owner.fileno(), owner_left)
        pool.run(lambda status: owner.send_now(msgpack.packb((protocol.READY, pool.address))))
    except PoolError as error:
        owner.send_now(msgpack.packb((protocol.BROKEN, *errors.to_wire(error))))
        raise SystemExit(1) from None
