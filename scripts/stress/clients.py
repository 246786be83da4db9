"""Client processes. Their counts live in shared memory, so they survive a kill."""

import collections
import pickle
import random
import signal
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

from scripts.stress.cases import Case
from trtpool import PoolClient
from trtpool.bench.load import processes
from trtpool.bench.pace import Pacer

OUTCOMES = ("right", "wrong", "failed", "shed")
COUNTS = ("submitted", *OUTCOMES, "duplicated")
SHOWN_FAULTS = 3
PLANTED_AT = 20


@dataclass(frozen=True)
class Traffic:
    address: str
    cases: Path
    concurrency: int
    rate: float | None = None
    """Jobs per second, sent whether or not answers come, instead of a fixed number in flight."""
    timeout: float | None = None
    """With one, a job that the pool turns away as late counts as shed, not as failed."""
    plant: str | None = None


class Client:
    def __init__(self, traffic: Traffic, seed: int) -> None:
        self._counts, self._stop = processes.RawArray("q", len(COUNTS)), processes.RawValue("b", 0)
        self.process = processes.Process(
            target=_send, args=(traffic, seed, self._counts, self._stop), daemon=True
        )
        self.process.start()
        self._unanswered = None

    def counts(self) -> collections.Counter[str]:
        counts = collections.Counter(dict(zip(COUNTS, self._counts, strict=True)))
        if self._unanswered:
            counts[self._unanswered] = counts["submitted"] - sum(counts[outcome] for outcome in OUTCOMES)
        return counts

    def has_answers(self) -> bool:
        return any(self.counts()[outcome] for outcome in OUTCOMES)

    def kill(self, unanswered: str = "abandoned") -> None:
        self.process.kill()
        self.process.join()
        self._unanswered = self._unanswered or unanswered


def finish(clients: Iterable[Client], patience: float) -> None:
    """Stop sending. A job that has no answer within `patience` seconds is lost."""
    clients, deadline = list(clients), time.monotonic() + patience
    for client in clients:
        client._stop.value = 1
    for client in clients:
        client.process.join(max(0, deadline - time.monotonic()))
        client.kill("lost")


class _Tally:
    def __init__(self, traffic: Traffic, counts: Any, stop: Any) -> None:
        self._counts, self._stop, self._lock = counts, stop, threading.Lock()
        self._sheds = ("DeadlineError", "OverloadedError") if traffic.timeout else ()
        self._unanswered: set[int] = set()
        self._shown = 0

    @property
    def running(self) -> bool:
        return not self._stop.value

    def _add(self, count: str) -> None:
        with self._lock:
            self._counts[COUNTS.index(count)] += 1

    def submitted(self, number: int) -> None:
        self._unanswered.add(number)
        self._add("submitted")

    def answered(self, number: int) -> None:
        try:
            self._unanswered.remove(number)
        except KeyError:
            self._add("duplicated")

    def record(self, started: float, rows: int, failure: str | None) -> None:
        if failure is None or failure.startswith(self._sheds):
            self._add("shed" if failure else "right")
            return
        self._add("wrong" if failure.startswith("wrong") else "failed")
        self._shown += 1
        if self._shown <= SHOWN_FAULTS:
            print(failure, file=sys.stderr)


def _send(traffic: Traffic, seed: int, counts: Any, stop: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(
        target=lambda: (parent_process().join(), signal.raise_signal(signal.SIGKILL)), daemon=True
    ).start()
    cases: list[Case] = pickle.loads(traffic.cases.read_bytes())
    random.Random(seed).shuffle(cases)
    tally = _Tally(traffic, counts, stop)

    def submit(number: int) -> Future[Any]:
        case, planted = cases[number % len(cases)], traffic.plant if number == PLANTED_AT else None
        tally.submitted(number)
        if planted == "lost":
            return Future()
        future = client.submit(case.batch, model=case.model, timeout=traffic.timeout)
        for _ in range(2 if planted == "duplicated" else 1):
            future.add_done_callback(lambda _: tally.answered(number))
        return future

    def judge(number: int, outputs: Any) -> str | None:
        case = cases[number % len(cases)]
        if case.accepts(outputs):
            return None
        return f"wrong answer from {case.model!r} to job {number}: {case.explain(outputs, cases)}"

    with PoolClient(traffic.address) as client:
        pacer = Pacer(tally, submit, 1, judge)
        if traffic.rate:
            pacer.open_loop(traffic.rate)
        else:
            pacer.closed_loop(traffic.concurrency)
