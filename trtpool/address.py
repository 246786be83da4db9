"""Where a pool listens: ipc://PATH or tcp://HOST:PORT."""

import ipaddress
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from trtpool.errors import ConfigError

MAX_SOCKET_PATH = 107


@dataclass(frozen=True)
class Address:
    text: str
    path: Path | None = None
    """Set for ipc://."""
    host: str = ""

    @property
    def is_local(self) -> bool:
        return self.path is not None or is_loopback(self.host)

    def __str__(self) -> str:
        return self.text


def parse(text: str) -> Address:
    if text.startswith("ipc://") and (path := text.removeprefix("ipc://")) and "\0" not in path:
        if len(os.fsencode(path)) > MAX_SOCKET_PATH:
            raise ConfigError(f"{text} is too long: a socket's path has at most {MAX_SOCKET_PATH} bytes")
        return Address(text, path=Path(path))
    try:
        url = urlsplit(text)
        if text == f"tcp://{url.netloc}" and url.hostname and url.port is not None:
            return Address(text, host=url.hostname)
    except ValueError:
        pass
    raise ConfigError(f"{text!r} is not an address; use ipc:///path/to/socket or tcp://HOST:PORT")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def private_folder() -> Path:
    """This user's folder for sockets.

    It is not under XDG_RUNTIME_DIR, which a service, a cron job and a login shell see differently.
    """
    folder = Path(f"/tmp/trtpool-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise ConfigError(f"{folder} must be a folder that only you can open; remove it, or name an address")
    return folder


def default() -> str:
    return os.environ.get("TRTPOOL_ADDRESS") or f"ipc://{private_folder()}/pool.sock"
