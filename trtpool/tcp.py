"""ZeroMQ settings that both ends of a tcp:// connection share."""

import struct
from pathlib import Path

import zmq
import zmq.auth
from zmq.utils import z85

from trtpool.errors import ConfigError

DEAD_LINK_SECONDS = 8
KEY_BYTES = 32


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
        keys = zmq.auth.load_certificate(path)
        if any(key is not None and len(z85.decode(key)) != KEY_BYTES for key in keys):
            raise ValueError("the key has the wrong length")
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise ConfigError(f"{path} is not a key made by `trtpool keygen`: {error}") from None
    return keys


def use_secret(connection: zmq.Socket[bytes], path: Path) -> None:
    public, secret = read_keys(path)
    if secret is None:
        raise ConfigError(f"{path} holds only a public key; name the .key_secret file")
    connection.curve_publickey, connection.curve_secretkey = public, secret
