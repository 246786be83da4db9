"""The load: closed-loop callers, arranged the same way for every system."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import trtpool
from scripts.benchmark import peer_clients
from scripts.benchmark.workload import PICTURES, Workload
from trtpool.bench.load import Meter
from trtpool.bench.pace import describe
from trtpool.tensors import Tensors

Style = Literal["call", "map", "pipeline"]
"""Blocking calls; `map` as it comes; or `map` with a set number of jobs out."""

BUFFERED_JOBS = 2


@dataclass(frozen=True)
class Callers:
    """One process's share of a row's load: a `trtpool.bench.load.Driver`."""

    protocol: str
    """sync, async or buffer for trtpool's own clients; otherwise a key of peer_clients.CLIENTS."""
    address: str
    model: str
    workload: Workload
    count: int
    """Callers with one job out each; or, for a pipeline, the jobs that each client keeps out."""
    style: Style = "call"
    clients: int = 1
    first: int = 0
    """Which job to begin with, so that callers do not all send the same one."""

    def __call__(self, meter: Meter) -> None:
        self.workload.job(0)  # Load it before there are threads.
        with contextlib.ExitStack() as stack:
            if self.protocol == "async":
                asyncio.run(self._on_event_loop(meter))
            elif self.protocol in peer_clients.CLIENTS:
                _in_threads(self.count, lambda caller: self._call_peer(meter, caller))
            else:
                clients = [stack.enter_context(trtpool.PoolClient(self.address)) for _ in range(self.clients)]
                _in_threads(self.clients, lambda index: self._use(clients[index], meter))

    def _numbers(self, meter: Meter, caller: int = 0) -> Iterator[int]:
        return itertools.takewhile(lambda _: meter.running, itertools.count(self.first + 5 * caller))

    def _call(self, meter: Meter, caller: int, infer: Callable[[int], Tensors], cycle: int = 1 << 62) -> None:
        for number in self._numbers(meter, caller):
            started = time.monotonic()
            try:
                outputs = infer(number % cycle)
            except Exception as error:  # Each client library has errors of its own.
                meter.record(started, 0, describe(error))
            else:
                self._record(meter, started, number % cycle, outputs)

    def _record(self, meter: Meter, started: float, number: int, outputs: Tensors) -> None:
        ended = time.monotonic()
        meter.record(started, self.workload.rows, self.workload.judge(number, outputs), ended)

    def _call_peer(self, meter: Meter, caller: int) -> None:
        with peer_clients.CLIENTS[self.protocol](self.address, self.model, self.workload) as infer:
            self._call(meter, caller, lambda number: infer(self.workload.job(number)))

    def _batches(self) -> list[Any]:
        """The jobs as trtpool's clients take them."""
        jobs = self.workload.jobs
        return [list(job[PICTURES]) for job in jobs] if PICTURES in jobs[0] else jobs

    def _use(self, client: Any, meter: Meter) -> None:
        batches = self._batches()
        if self.protocol == "buffer":  # As if a camera or a decoder had written there.
            batches = [_in_buffers(client, job) for job in batches[:BUFFERED_JOBS]]
        cycle = len(batches)
        if self.style == "call":

            def infer(number: int) -> Tensors:
                return client.infer(batches[number], model=self.model)

            _in_threads(self.count, lambda caller: self._call(meter, caller, infer, cycle))
        else:
            sent: collections.deque[tuple[float, int]] = collections.deque()
            window = self.count if self.style == "pipeline" else None
            for outputs in client.map(self._feed(meter, batches, sent), model=self.model, window=window):
                self._record(meter, *sent.popleft(), outputs)

    def _feed(
        self, meter: Meter, batches: list[Any], sent: collections.deque[tuple[float, int]]
    ) -> Iterator[Any]:
        for number in self._numbers(meter):
            sent.append((time.monotonic(), number % len(batches)))
            yield batches[number % len(batches)]

    async def _on_event_loop(self, meter: Meter) -> None:
        batches = self._batches()

        async def call(caller: int) -> None:
            for number in self._numbers(meter, caller):
                started = time.monotonic()
                outputs = await client.infer(batches[number % len(batches)], model=self.model)
                self._record(meter, started, number, outputs)

        async with trtpool.AsyncPoolClient(self.address) as client:
            if self.style == "map":
                sent: collections.deque[tuple[float, int]] = collections.deque()
                async for outputs in client.map(self._feed(meter, batches, sent), model=self.model):
                    self._record(meter, *sent.popleft(), outputs)
            else:
                await asyncio.gather(*map(call, range(self.count)))


def _in_buffers(client: Any, job: Tensors) -> Tensors:
    buffers = {name: client.buffer(array.shape, array.dtype) for name, array in job.items()}
    for name, array in job.items():
        buffers[name][...] = array
    return buffers


def _in_threads(count: int, work: Callable[[int], None]) -> None:
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(work, range(count)))
