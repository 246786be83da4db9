"""ZeroMQ settings that both ends of a tcp:// connection share."""

from pathlib import Path

import zmq
import zmq.auth

from trtpool.errors import ConfigError

DEAD_LINK_SECONDS = 8


def configure(connection: zmq.Socket[bytes], host: str) -> None:
    # The kernel can tell a slow link from a cut one. ZeroMQ's heartbeats would queue behind a large job.
    connection.tcp_keepalive = connection.tcp_keepalive_intvl = 1
    connection.tcp_keepalive_idle = 2
    connection.tcp_maxrt = DEAD_LINK_SECONDS * 1000
    connection.ipv6 = ":" in host
    connection.linger = 0


def read_keys(path: Path) -> tuple[bytes, bytes | None]:
    """The public key in a certificate file, and the secret one if it has it."""
    try:
        return zmq.auth.load_certificate(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is not a key made by `trtpool keygen`: {error}") from None


def use_secret(connection: zmq.Socket[bytes], path: Path) -> None:
    public, secret = read_keys(path)
    if secret is None:
        raise ConfigError(f"{path} holds only a public key; name the .key_secret file")
    connection.curve_publickey, connection.curve_secretkey = public, secret
