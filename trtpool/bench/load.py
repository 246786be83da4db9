"""Run load from several processes, and measure a window of it."""

import array
import collections
import contextlib
import multiprocessing
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Self

import numpy as np

from trtpool.errors import DeadlineError, PoolError

# Forking a warm server takes milliseconds and, unlike a plain fork, is safe beside the caller's threads.
processes = multiprocessing.get_context("forkserver")

WARM_JOBS = 3
MAX_REASONS = 20
"""Messages often hold numbers. Past this many different ones, only the error's class is counted."""


class Meter:
    """One process's record of its jobs. Any thread may use it."""

    def __init__(self, stop: Any, pipe: Connection) -> None:
        self._stop, self._pipe = stop, pipe
        self._lock = threading.Lock()
        self._ended = 0
        self.jobs = array.array("d")
        """Start, end and rows of each good job, flat."""
        self.failures: collections.Counter[str] = collections.Counter()

    @property
    def running(self) -> bool:
        return not self._stop.value

    def record(
        self, started: float, rows: int, failure: str | None = None, ended: float | None = None
    ) -> None:
        """A job has ended, by default just now. Times are from time.monotonic(), which processes share."""
        ended = ended or time.monotonic()
        with self._lock:
            if failure is None:
                self.jobs.extend((started, ended, rows))
            else:
                known = failure in self.failures or len(self.failures) < MAX_REASONS
                self.failures[failure if known else failure.partition(":")[0]] += 1
            self._ended += 1
            if self._ended == WARM_JOBS:
                self._pipe.send(None)


Driver = Callable[[Meter], None]
"""Sends jobs while `meter.running`. It must be picklable."""


@dataclass(frozen=True)
class Measurement:
    """The jobs that ended well within the window, and the failures of the whole run."""

    seconds: float
    jobs: int
    jobs_per_s: float
    rows_per_s: float
    p50_ms: float | None
    p99_ms: float | None
    failures: dict[str, int]


class Load:
    """Runs each driver in its own process. The `with` block begins once all of them are getting answers."""

    def __init__(self, drivers: Sequence[Driver], patience: float = 60) -> None:
        """`patience` is how many seconds the drivers may take to warm up, and again to finish."""
        self._drivers, self._patience = drivers, patience
        self._stop = processes.RawValue("b", 0)
        self._children: list[tuple[Any, Connection]] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as failed:
            failed.push(self)
            for driver in self._drivers:
                ours, theirs = processes.Pipe(duplex=False)
                child = processes.Process(target=_drive, args=(driver, self._stop, theirs), daemon=True)
                child.start()
                theirs.close()
                self._children.append((child, ours))
            self._hear_all("get their first answers")
            failed.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for child, pipe in self._children:
            child.kill()
            child.join()
            pipe.close()

    @property
    def pids(self) -> list[int]:
        return [child.pid for child, _ in self._children]

    def finish(self, start: float, end: float) -> Measurement:
        """Stop the load, and sum up the window between two readings of time.monotonic()."""
        self._stop.value = 1
        records = self._hear_all("finish their last jobs")
        jobs = np.concatenate([np.frombuffer(jobs).reshape(-1, 3) for jobs, _ in records])
        started, ended, rows = jobs[(start <= jobs[:, 1]) & (jobs[:, 1] < end)].T
        p50, p99 = np.percentile((ended - started) * 1e3, [50, 99]).tolist() if len(rows) else (None, None)
        failures = dict(sum((failures for _, failures in records), collections.Counter()))
        seconds = end - start
        return Measurement(seconds, len(rows), len(rows) / seconds, rows.sum() / seconds, p50, p99, failures)

    def _hear_all(self, what: str) -> list[Any]:
        deadline, messages = time.monotonic() + self._patience, []
        for _, pipe in self._children:
            if not pipe.poll(max(0, deadline - time.monotonic())):
                raise DeadlineError(f"the load processes did not {what} within {self._patience:g} s")
            try:
                messages.append(pipe.recv())
            except EOFError:
                raise PoolError(f"a load process died before it could {what}") from None
            if isinstance(messages[-1], PoolError):
                raise messages[-1]
        return messages


def _drive(driver: Driver, stop: Any, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends us.
    threading.Thread(target=_stop_with_parent, args=(stop,), daemon=True).start()
    meter = Meter(stop, pipe)
    try:
        driver(meter)
        pipe.send((meter.jobs, meter.failures))
    except PoolError as error:
        pipe.send(error)
    except Exception:
        pipe.send(PoolError(f"a load process failed:\n{traceback.format_exc()}"))


def _stop_with_parent(stop: Any) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        stop.value = 1
