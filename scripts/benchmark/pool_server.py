"""`trtpool serve` on a site's settings, and what it spends while it is under load."""

import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
import yaml

import trtpool
from scripts.benchmark.server import HOST, Server, free_port


class PoolServer(Server):
    def __init__(
        self, folder: Path, config: Mapping[str, Any], env: Mapping[str, str], gateway: bool
    ) -> None:
        self.folder = folder
        folder.mkdir(parents=True)
        self._socket = folder / "pool.sock"
        self.ipc, self.tcp = f"ipc://{self._socket}", f"tcp://{HOST}:{free_port()}"
        settings = {"listen": [self.ipc, self.tcp], **config}
        if gateway:
            self.http, self.grpc = (f"{HOST}:{free_port()}" for _ in range(2))
            settings |= {"http": self.http, "grpc": self.grpc}
        (folder / "pool.yaml").write_text(yaml.safe_dump(settings))
        command = [sys.executable, "-m", "trtpool", "serve", "--config", folder / "pool.yaml"]
        super().__init__(command, folder / "pool.log", {"POOL_FOLDER": str(folder), **env})

    def is_ready(self) -> bool:
        if not self._socket.exists():
            return False
        try:
            with trtpool.PoolClient(self.ipc) as client:
                status = client.status()
        except trtpool.PoolError:
            return False
        if status["ready"]:
            self.resident_at_rest = resident_bytes(status)
        return status["ready"]


class Usage:
    """The cores that groups of processes keep busy from now on."""

    def __init__(self, **groups: Iterable[int]) -> None:
        self._groups = {name: [psutil.Process(pid) for pid in pids] for name, pids in groups.items()}
        self._since, self._before = time.monotonic(), self._cpu_seconds()

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(sum(p.cpu_times()[:2]) for p in group) for name, group in self._groups.items()}

    def cores(self) -> dict[str, float]:
        seconds = time.monotonic() - self._since
        return {name: (now - self._before[name]) / seconds for name, now in self._cpu_seconds().items()}


def resident_bytes(status: Mapping[str, Any]) -> int:
    """Of the supervisor and its workers."""
    pids = [status["pid"], *(worker["pid"] for worker in status["workers"])]
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)
