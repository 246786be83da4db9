"""One stress run: a private pool, its clients, and the verdict."""

import collections
import contextlib
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from scripts.benchmark import prepare
from scripts.benchmark.pool_server import PoolServer
from scripts.stress import cases, clients, faults, watch
from scripts.stress.clients import Client, Traffic
from trtpool import PoolClient
from trtpool.config import load_config
from trtpool.errors import ConfigError

READING_SECONDS = 0.25
MAX_READINGS = 4096
TOLERANCE = {"cpu": 1e-3, "gpu": 0.05}
BREACHES = ("wrong", "failed", "lost", "duplicated")


class Breach(Exception):
    """The pool broke its promise in a way that ends the run."""


@dataclass(frozen=True)
class Options:
    config: Path | None
    clients: int
    concurrency: int
    files: Sequence[Path]
    shapes: dict[str, list[int]]
    tolerance: float | None
    patience: float
    plant: str | None
    seed: int


def settings_of(config: Path | None, folder: Path) -> dict[str, Any]:
    """The config without its addresses, so that a run never collides with the pool that uses it."""
    if config is None:
        model = {"path": str(prepare.onnx_file(folder, "affine", tiny=True))}
        return {"devices": "cpu", "workers_per_device": 2, "models": {"affine": model}}
    addresses = {"listen", "http", "grpc", "gateway", "curve"}
    return load_config(config).model_dump(
        mode="json", exclude=addresses, exclude_unset=True, exclude_none=True
    )


@contextlib.contextmanager
def trial(
    options: Options, adjust: Callable[[dict[str, Any]], None] | None = None, hook: bool = False
) -> Iterator["Trial"]:
    """`adjust` may change the pool's settings. With `hook`, faults.after runs behind the first model."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stress-")))
        settings, env = settings_of(options.config, folder), {}
        if adjust:
            adjust(settings)
        if hook or options.plant in faults.IN_WORKER:
            model = next(iter(settings["models"].values()))
            env["STRESS_AFTER"], model["after"] = model.get("after", ""), f"{faults.__name__}:after"
        pool = PoolServer(folder / "pool", settings, env, gateway=False)
        stack.callback(pool.stop)
        try:
            pool.wait(settings.get("timeouts", {}).get("start", 3600))
        except RuntimeError as error:
            raise ConfigError(str(error)) from None
        run = Trial(options, pool, stack.enter_context(PoolClient(pool.ipc)))
        stack.callback(lambda: [client.kill() for client in run.clients])
        try:
            yield run
        except Breach as breach:
            run.breaches.append(str(breach))
        run.conclude()


class Trial:
    def __init__(self, options: Options, pool: PoolServer, client: PoolClient) -> None:
        self.options, self.pool, self.client = options, pool, client
        self.breaches: list[str] = []
        self.clients: list[Client] = []
        self.steady: list[Client] = []
        """The clients that are never killed, and so must get every answer."""
        self._retired: collections.Counter[str] = collections.Counter()
        self._readings: list[watch.Reading] = []
        self._times: list[float] = []
        self._interval, self._seed = READING_SECONDS, options.seed

        status = client.status()
        self.workers = len(status["workers"])
        self.on_gpu = status["workers"][0]["device"] != "cpu"
        tolerance = options.tolerance or TOLERANCE["gpu" if self.on_gpu else "cpu"]
        found = cases.collect(client, options.files, options.shapes, tolerance, options.seed)
        print(f"{len(found)} different jobs; {cases.look_alikes(found)} pairs of them have answers alike")
        (file := pool.folder / "cases").write_bytes(pickle.dumps(found))
        self.traffic = Traffic(pool.ipc, file, options.concurrency)
        self._ended_before, self._began = self._ended_in_pool(), time.monotonic()
        if options.plant in faults.IN_WORKER:
            (pool.folder / options.plant).touch()

    def start_client(self, **changes: Any) -> Client:
        self._seed += 1
        self.clients.append(Client(replace(self.traffic, **changes), self._seed))
        return self.clients[-1]

    def start_load(self, **changes: Any) -> None:
        """Replace the steady clients, and wait until the new ones are getting answers."""
        clients.finish(self.steady, self.options.patience)
        self.steady = [
            self.start_client(plant=self.options.plant, **changes) for _ in range(self.options.clients)
        ]
        self.wait_for("a first answer", lambda: all(map(Client.has_answers, self.steady)))
        self._readings, self._times = [], []

    def retire(self, client: Client, kill: bool = False) -> None:
        if kill:
            client.kill()
        clients.finish([client], self.options.patience)
        self.clients.remove(client)
        self._retired += client.counts()

    def counts(self) -> collections.Counter[str]:
        return sum((client.counts() for client in self.clients), self._retired.copy())

    def worker_pids(self) -> set[int]:
        return {worker["pid"] for worker in self.client.status()["workers"]}

    def has_replaced(self, pids: set[int], count: int = 1) -> bool:
        """Whether the pool is whole, with at least `count` workers that are not among `pids`."""
        status = self.client.status()
        return self.is_whole(status) and sum(w["pid"] not in pids for w in status["workers"]) >= count

    def is_whole(self, status: dict[str, Any]) -> bool:
        return [worker["state"] for worker in status["workers"]] == ["ready"] * self.workers

    def run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_for("the end", lambda: time.monotonic() >= end, seconds + 1)

    def wait_for(self, what: str, condition: Callable[[], bool], patience: float | None = None) -> None:
        """Take readings until `condition` holds."""
        patience = patience or self.options.patience
        deadline = time.monotonic() + patience
        while not condition():
            if time.monotonic() > deadline:
                raise Breach(f"waited {patience:g} s in vain for {what}")
            if self.pool.process.poll() is not None or not all(c.process.is_alive() for c in self.steady):
                raise Breach("the pool or a client died by itself")
            self.take_reading()
            time.sleep(0.02)

    def take_reading(self) -> None:
        """Only of a whole pool: one that lacks a worker would look smaller than it is."""
        now = time.monotonic() - self._began
        if self._times and now < self._times[-1] + self._interval:
            return
        if self.is_whole(status := self.client.status()):
            with contextlib.suppress(psutil.Error):
                self._readings.append(watch.read(status, [client.process.pid for client in self.steady]))
                self._times.append(now)
        if len(self._times) >= MAX_READINGS:
            self._readings, self._times, self._interval = (
                self._readings[::2],
                self._times[::2],
                self._interval * 2,
            )

    def _ended_in_pool(self) -> int:
        models = self.client.status()["models"].values()
        return sum(model["jobs_ok"] + sum(model["jobs_failed"].values()) for model in models)

    def conclude(self) -> None:
        clients.finish(self.clients, self.options.patience)
        seconds, counts = time.monotonic() - self._began, self.counts()
        if self.pool.process.poll() is None:
            # A future ends only once, so a job that ended twice may show only in the pool's count.
            counts["duplicated"] += max(0, self._ended_in_pool() - self._ended_before - counts["submitted"])
        if self._readings:
            print(watch.table(self._readings, self._times))
        if len(self._readings) < watch.MIN_READINGS:
            print("The run was too short to judge memory and descriptors.")
        elif counts["submitted"] < watch.MIN_JOBS:
            print(f"The run was too short to judge memory, which takes {watch.MIN_JOBS:,} jobs.")
        shown = ["submitted", "right", *BREACHES, *(name for name in ("shed", "abandoned") if counts[name])]
        print(", ".join(f"{name} {counts[name]:,}" for name in shown), f"in {seconds:,.1f} s")
        self.breaches += [f"{counts[name]:,} {name}" for name in BREACHES if counts[name]]
        self.breaches += watch.growth(self._readings, counts["submitted"])
        if self.breaches:
            raise Breach(
                f"{'; '.join(self.breaches)}\nThe pool's log ends with:\n{self.pool.output()[-1500:]}"
            )
