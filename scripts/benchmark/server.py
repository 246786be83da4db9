"""A server in a process group of its own, with its output in a log file."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
REPOSITORY = Path(__file__).parents[2]

_ports_given: set[int] = set()


def free_port() -> int:
    """Never the same port twice, because several servers start side by side."""
    while True:
        with socket.create_server((HOST, 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def answers(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except OSError:
            return False


class Server:
    """Starts at once and does not wait, so that many can load together. `with` waits until it is ready."""

    grace = 5.0
    """Seconds between SIGTERM and SIGKILL."""

    def __init__(self, command: Sequence[object], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=REPOSITORY,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def is_ready(self) -> bool:
        raise NotImplementedError

    def wait(self, timeout: float = 120) -> None:
        self.wait_until(self.is_ready, timeout)

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            status = self.process.poll()
            if status is not None or time.monotonic() > deadline:
                what = f"was not ready in {timeout:g} s" if status is None else f"exited with {status}"
                raise RuntimeError(f"the server {what}; {self.log} ends with:\n{self.output()[-2000:]}")
            time.sleep(0.05)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(self.grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self) -> Self:
        try:
            self.wait()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
