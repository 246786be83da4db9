"""Clients on this machine: a Unix socket for messages, shared memory for tensors."""

import contextlib
import io
import socket
from pathlib import Path

from filelock import FileLock, Timeout

from trtpool import linux
from trtpool.channel import Channel
from trtpool.errors import ConfigError, ProtocolError
from trtpool.logs import log
from trtpool.supervisor.desk import Desk
from trtpool.supervisor.peers import Peer
from trtpool.supervisor.site import Site


def listen(path: Path, site: Site, desk: Desk, cleanup: contextlib.ExitStack) -> None:
    server = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cleanup.enter_context(FileLock(f"{path}.lock", timeout=0))
        if path.is_socket() and not _answers(path):
            path.unlink()  # Left by a pool that was killed.
        server.bind(str(path))
    except Timeout:
        raise ConfigError(f"listen: another pool is already serving ipc://{path}") from None
    except OSError as error:
        raise ConfigError(f"listen: cannot listen on ipc://{path}: {error.strerror or error}") from None
    cleanup.callback(path.unlink, missing_ok=True)
    server.listen(socket.SOMAXCONN)
    server.setblocking(False)

    def accept() -> None:
        try:
            UnixPeer(site, desk, server.accept()[0])
        except OSError as error:
            # Out of descriptors. The client still waits, so trying again at once would only spin.
            log.warning("cannot accept a client: %s", error)
            site.loop.wait_for(server.fileno(), 0)
            desk.at_next_ping.append(lambda: site.loop.wait_for(server.fileno(), linux.READABLE))

    site.loop.watch(server.fileno(), accept)


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return False
        return True


class UnixPeer(Peer):
    def __init__(self, site: Site, desk: Desk, connection: socket.socket) -> None:
        super().__init__(site, next(desk.numbers), desk.limits.job_bytes)
        self._desk, self._loop = desk, site.loop
        self._channel = Channel(connection, trusted=False)
        self._loop.watch(connection.fileno(), self._on_event)

    def _on_event(self) -> None:
        try:
            if self.is_behind:
                self._fall_behind(not self._channel.flush())
            else:
                self._desk.hear(self, self._channel.receive())
        except ProtocolError as error:
            self._desk.expel(self, error)
        except OSError:
            self._desk.see_off(self)

    def flush(self) -> None:
        if self.outbox:
            data = b"".join(self.outbox)
            self.outbox.clear()
            self._fall_behind(not self._channel.send(data))

    def _fall_behind(self, behind: bool) -> None:
        """A client that does not read its replies is not listened to either, so they cannot pile up."""
        if behind != self.is_behind:
            self.is_behind = behind
            self._loop.wait_for(self._channel.fileno(), linux.WRITABLE if behind else linux.READABLE)

    def ping(self) -> None:
        if not self.is_behind:
            super().ping()

    def take_file(self) -> io.FileIO:
        return self._channel.take_file()

    def hang_up(self) -> None:
        self._loop.forget(self._channel.fileno())
        self._channel.close()
