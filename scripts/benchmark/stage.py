"""Starts the servers of one site: all side by side, and none while something is being timed."""

import json
import shutil
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.benchmark import ceiling, peers, prepare, runner
from scripts.benchmark.ceiling import EngineFile
from scripts.benchmark.pool_server import PoolServer
from scripts.benchmark.rows import Row, Site
from scripts.benchmark.server import Server
from scripts.benchmark.workload import Workload

_threads = ThreadPoolExecutor(128)
_making: dict[Path, threading.Lock] = defaultdict(threading.Lock)
_started = time.monotonic()


def note(text: str) -> None:
    sys.stderr.write(f"[{time.monotonic() - _started:5.1f} s] {text}\n")


@dataclass(frozen=True)
class Options:
    work: Path
    on_cpu: bool
    seconds: float
    warmup: float
    patience: float
    systems: Sequence[str]
    variants: dict[str, dict[str, Any]] = field(default_factory=lambda: {"": {}})
    """Changes to the pool's settings, by label. `model` goes to its models, and `env` to its process."""


def server_of(system: str) -> str:
    if system in ("trtpool-http", "trtpool-grpc"):
        return "gateway"
    return "bare" if system in ("ceiling", "loop") else system.partition("-")[0]


class Stage:
    def __init__(self, site: Site, rows: Sequence[Row], options: Options) -> None:
        self.site, self.rows, self.options = site, rows, options
        self._needed = {server_of(system) for row in rows for system in self.systems(row)}
        self._scratch = Path(tempfile.mkdtemp(prefix="benchmark-"))  # Short enough for sockets.
        self._tasks: dict[tuple[str, str], Future[Any]] = {}
        self._running: list[Server | prepare.Helper] = []

    def systems(self, row: Row) -> list[str]:
        return [system for system in row.systems if system in self.options.systems]

    def workload(self, data: str, rows: int) -> Workload:
        self.get("answers", data)
        return Workload(self.options.work / f"{data}.answers", rows)

    def get(self, what: str, which: str = "") -> Any:
        """What a start-up task made; or its error, for each measurement that depends on it."""
        return self._tasks[what, which].result()

    def begin(self) -> None:
        """Export, build, and start the pools, which compile every kernel that the others will need."""
        for network in self.site.models:
            self._start(self._export, "onnx", network)
        for data in {row.samples for row in self.rows} | set(list(self.site.models)[1:]):
            self._start(self._answers, "answers", data)
        if self._needed & {"bare", "triton", "mosec"}:
            self._start(self._engine, "engine")
        if "trtpool" in self._needed:
            self._start(self._pool, "trtpool")

    def complete(self) -> None:
        """Start the rest. They hold too much GPU memory to run for all sites at once."""
        if not self._tasks:
            self.begin()
        self.wait()
        pool = self._tasks.get(("trtpool", ""))
        if self._needed & {"triton", "mosec"} and (pool is None or pool.exception()):
            self._start(lambda _: prepare.apart(runner.compile_kernels, self._runner()), "kernels")
            self.wait()  # Or else each of the peers' processes would compile them for itself.
        for server in self._needed & {"bare", "triton", "mosec"}:
            self._start(getattr(self, f"_{server}"), server)
        for variant in self.options.variants:
            if "trtpool" in self._needed and variant:
                self._start(self._pool, "trtpool", variant)
            if "gateway" in self._needed:
                self._start(lambda variant: self._pool(variant, gateway=True), "gateway", variant)
        self.wait()

    def wait(self) -> None:
        wait(self._tasks.values())

    def stop(self) -> None:
        while self._running:
            stopping, self._running = self._running, []
            list(_threads.map(lambda server: server.stop(), stopping))
        logs = self.options.work / "logs" / self.site.name
        for log in self._scratch.rglob("*.log"):
            logs.mkdir(parents=True, exist_ok=True)
            shutil.copy(log, logs / "-".join(log.relative_to(self._scratch).parts))
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self, task: Callable[[str], Any], what: str, which: str = "") -> None:
        def report(future: Future[Any]) -> None:
            outcome = f"FAILED: {future.exception()!r}" if future.exception() else "ready"
            note(" ".join(filter(None, [f"{self.site.name}:", what, which, outcome.replace("\\n", "\n")])))

        self._tasks[what, which] = _threads.submit(task, which)
        self._tasks[what, which].add_done_callback(report)

    def _export(self, network: str) -> Path:
        with _making[self.options.work / network]:
            return prepare.onnx_file(self.options.work, network, self.options.on_cpu)

    def _answers(self, data: str) -> None:
        file = self.options.work / f"{data}.answers"
        model = self.get("onnx", data if data in self.site.models else self.site.network)
        with _making[file]:
            if not file.exists():
                prepare.apart(prepare.write_answers, model, data, file)

    def _model(self, network: str) -> dict[str, Any]:
        return {"path": str(self.get("onnx", network)), **self.site.models[network]}

    def _engine(self, _: str) -> EngineFile:
        if self.options.on_cpu or self.site.pool:
            return EngineFile(self.get("onnx", self.site.network))
        return prepare.apart(prepare.build_engine, self._model(self.site.network))

    def _serve(self, server: Server) -> Server:
        self._running.append(server)
        server.wait(self.options.patience)
        return server

    def _pool(self, variant: str, gateway: bool = False) -> Server:
        changes = dict(self.options.variants[variant])
        model, env = changes.pop("model", {}), {k: str(v) for k, v in changes.pop("env", {}).items()}
        config = self.site.pool or {"devices": "cpu" if self.options.on_cpu else [0]}
        config = config | {"models": {name: self._model(name) | model for name in self.site.models}}
        name = f"{'gateway' if gateway else 'pool'}{list(self.options.variants).index(variant)}"
        return self._serve(PoolServer(self._scratch / name, config | changes, env, gateway))

    def _bare(self, _: str) -> prepare.Helper:
        self._running.append(helper := prepare.Helper())
        if not self.site.pool:
            helper.call(ceiling.warm, self.get("engine"), timeout=self.options.patience)
        return helper

    def _settings(self, peer: str) -> set[peers.Setting]:
        rows = [row for row in self.rows if peer in map(server_of, self.systems(row))]
        return {setting for row in rows for setting in peers.settings_for(peer, row)}

    def _runner(self) -> str:
        plan, kernels = self.get("engine")
        return json.dumps(
            {"engine": plan, "kernels": kernels, "model": self._model(self.site.network)}, default=str
        )

    def _triton(self, _: str) -> Server:
        settings = self._settings("triton")
        workloads = {setting.data: self.workload(setting.data, 1) for setting in settings}
        return self._serve(peers.start_triton(self._scratch / "triton", settings, workloads, self._runner()))

    def _mosec(self, _: str) -> Server:
        return self._serve(peers.Mosec(self._scratch, self._settings("mosec"), self._runner()))
