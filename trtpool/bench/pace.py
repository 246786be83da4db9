"""When the next job goes out: as soon as one returns, or at random moments at a given rate."""

import itertools
import queue
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from trtpool.errors import PoolError

Submit = Callable[[int], Future[Any]]
"""Sends the job of this number."""
Judge = Callable[[int, Any], str | None]
"""Given a job's number and result: what is wrong with it, or None."""


class Recorder(Protocol):
    @property
    def running(self) -> bool: ...

    def record(self, started: float, rows: int, failure: str | None, /) -> None: ...


class Pacer:
    """Keeps jobs of `rows` rows going while the meter runs, then waits for those still out."""

    def __init__(self, meter: Recorder, submit: Submit, rows: int, judge: Judge | None = None) -> None:
        self._meter, self._submit, self._rows, self._judge = meter, submit, rows, judge
        self._numbers = itertools.count()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def closed_loop(self, concurrency: int) -> None:
        out = 0
        while self._meter.running:
            if out == concurrency:
                self._ended.get()
            else:
                out += 1
            self._send(time.monotonic(), wait=concurrency == 1)
        self._drain(out)

    def open_loop(self, rate: float) -> None:
        """Poisson arrivals. A job's time counts from when it was due, so a stalled sender hides nothing."""
        out, due = 0, time.monotonic()
        while self._meter.running:
            early = due - time.monotonic()
            if early > 0:
                time.sleep(min(early, 0.1))
                continue
            self._send(due)
            out += 1
            due += random.expovariate(rate)
        self._drain(out)

    def _send(self, started: float, wait: bool = False) -> None:
        """A lone caller waits, as `infer` does: a callback's change of thread would add to its latency."""
        number = next(self._numbers)

        def finish(future: Future[Any]) -> None:
            try:
                if error := future.exception():
                    self._meter.record(started, self._rows, describe(error))
                else:
                    self._meter.record(
                        started, self._rows, self._judge and self._judge(number, future.result())
                    )
            finally:
                self._ended.put(None)

        try:
            future = self._submit(number)
        except PoolError as error:
            self._meter.record(started, self._rows, describe(error))
            self._ended.put(None)
            return
        if wait:
            finish(future)
        else:
            future.add_done_callback(finish)

    def _drain(self, out: int) -> None:
        for _ in range(out):
            self._ended.get()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]
