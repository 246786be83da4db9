"""Pool: `trtpool serve`, for the length of a `with` block."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trtpool import errors, protocol
from trtpool.channel import Channel
from trtpool.client.aio import AsyncPoolClient
from trtpool.client.base import BaseClient, File
from trtpool.client.blocking import PoolClient
from trtpool.errors import ConfigError, UnavailableError

if TYPE_CHECKING:
    from trtpool.config import PoolConfig


class Pool:
    """A pool that belongs to this program, and shuts down if the program dies.

    It runs in a fresh interpreter. So the script needs no `__main__` guard, and may have used CUDA.
    """

    def __init__(self, config: "File | Mapping[str, Any] | PoolConfig") -> None:
        """`config` is a YAML file, or the same settings with paths relative to the current folder."""
        self._config = config
        self._cleanup = contextlib.ExitStack()
        self._running: tuple[str, int] | None = None

    def start(self) -> tuple[str, int]:
        """Returns the address and process id once every worker is warm. `with` and `client()` call it."""
        if self._running is None:
            with contextlib.ExitStack() as cleanup:
                self._running = self._launch(cleanup)
                self._cleanup = cleanup.pop_all()
        return self._running

    @property
    def address(self) -> str:
        """The pool's private socket. It also listens wherever its config says."""
        return self.start()[0]

    @property
    def pid(self) -> int:
        return self.start()[1]

    def client(self) -> PoolClient:
        return self._kept_alive_by(PoolClient(self.address))

    def async_client(self) -> AsyncPoolClient:
        return self._kept_alive_by(AsyncPoolClient(self.address))

    def _kept_alive_by[Client: BaseClient](self, client: Client) -> Client:
        """A pool that is collected shuts down, which must not happen to `Pool(config).client()`."""
        client._pool = self
        return client

    def close(self) -> None:
        """Finish the jobs in flight, and stop."""
        self._running = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launch(self, cleanup: contextlib.ExitStack) -> tuple[str, int]:
        ours, theirs = socket.socketpair()
        channel = cleanup.enter_context(contextlib.closing(Channel(ours)))
        _lifelines.add(channel)
        with theirs:
            command = ["serve", "--config", str(self._config_file(cleanup)), "--owner", str(theirs.fileno())]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trtpool", *command],
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the script, which then leaves its `with` block.
            )
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        try:
            while not (messages := channel.receive()):
                poller.poll()
        except OSError:
            raise UnavailableError(f"the pool exited with code {process.wait()} while starting") from None
        kind, *report = messages[0]
        if kind != protocol.READY:
            raise errors.from_wire(*report)
        return report[0], process.pid

    def _config_file(self, cleanup: contextlib.ExitStack) -> Path:
        config = self._config
        if isinstance(config, str | os.PathLike):
            if not Path(config).is_file():
                raise ConfigError(f"the config file {config} does not exist")
            return Path(config)
        import yaml

        from trtpool.config import PoolConfig, parse

        if isinstance(config, Mapping):
            config = parse(PoolConfig, config, Path(config.get("folder", "")).absolute())
        # In the file, an empty `image:` or `pad:` would turn that section on.
        settings = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        settings["folder"] = str(config.folder.absolute())
        file = cleanup.enter_context(tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml"))  # noqa: SIM115
        yaml.safe_dump(settings, file, sort_keys=False)
        file.flush()
        return Path(file.name)


def _after_fork() -> None:
    """A pool ends when its channel closes, which a child that outlives the script would put off."""
    for channel in _lifelines:
        channel.close()


_lifelines: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
