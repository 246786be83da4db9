"""The rates with no server: the ceiling, the hand-written loop, and one memory copy."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.benchmark.samples import OUTPUT
from scripts.benchmark.workload import Workload
from trtpool.tensors import Array

BATCH_SIZES = (64, 32, 16, 8, 4, 2, 1)
MAX_STREAMS = 8
TRIAL_SECONDS = 0.15

Figures = dict[str, Any]


class EngineFile(NamedTuple):
    """The plan that every system loads, with RTX's compiled kernels; or, on the CPU, the ONNX file."""

    path: Path
    kernels: Path | None = None

    @property
    def on_gpu(self) -> bool:
        return self.path.suffix != ".onnx"


class _OnCpu:
    """Stands in for bare.Engine, Stream and Loop in a rehearsal."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self._path, self._session = path, onnxruntime.InferenceSession(path)

    def open_stream(self) -> "_OnCpu":
        return _OnCpu(self._path)

    open_loop = open_stream

    def infer(self, batch: Array) -> Array:
        return self._session.run(None, {"input": batch})[0]

    def load(self, batch: Array) -> None:
        self._batch = batch

    def start(self) -> None:
        self.result = self.infer(self._batch)

    def is_done(self) -> bool:
        return True


@cache
def _engine(file: EngineFile) -> Any:
    if not file.on_gpu:
        return _OnCpu(file.path)
    from scripts.benchmark.bare import Engine

    return Engine(*file)


@cache
def _stream(file: EngineFile, number: int) -> Any:
    return _engine(file).open_stream()


def warm(file: EngineFile) -> None:
    for number in range(4):
        _stream(file, number)


def _arrangements(in_flight: int) -> Iterator[tuple[int, int]]:
    """Batch sizes and stream counts that hold between half and all of the images in flight."""
    for batch in BATCH_SIZES:
        for streams in (1, 2, 3, 4, 6, MAX_STREAMS):
            if in_flight / 2 <= batch * streams <= in_flight and (streams > 1 or batch == in_flight):
                yield batch, streams


def ceiling(file: EngineFile, workload: Workload, in_flight: int, seconds: float) -> Figures:
    def run(batch: int, count: int, seconds: float) -> Figures:
        batches = replace(workload, rows=batch)
        streams = [_stream(file, number) for number in range(count)]
        for number, stream in enumerate(streams):
            stream.load(batches.job(number)["input"])
        _replay(streams, 0.02)
        figures = _figures(*_replay(streams, seconds), batch)
        # Checked afterwards: the one thread here has no time to spare between batches.
        faults = [batches.judge(number, {OUTPUT: stream.result}) for number, stream in enumerate(streams)]
        return figures | {"setting": f"batch {batch} x {count} streams", "failures": _count(faults)}

    trials = {trial: run(*trial, TRIAL_SECONDS)["rows_per_s"] for trial in _arrangements(in_flight)}
    tried = {f"{batch}x{count}": round(rate) for (batch, count), rate in trials.items()}
    return run(*max(trials, key=trials.__getitem__), seconds) | {"tried": tried}


def _replay(streams: list[Any], seconds: float) -> tuple[list[float], float]:
    """Restart each stream the moment it is done. Returns each batch's time, and the time for all."""
    begin = time.perf_counter()
    times, running = [], {}
    for stream in streams:
        running[stream] = time.perf_counter()
        stream.start()
    while running:
        for stream in [stream for stream in running if stream.is_done()]:
            now = time.perf_counter()
            times.append(now - running.pop(stream))
            if now < begin + seconds:
                running[stream] = now
                stream.start()
    return times, time.perf_counter() - begin


def loop(file: EngineFile, workload: Workload, seconds: float) -> Figures:
    infer = _engine(file).open_loop().infer
    return _repeat(lambda batch: {OUTPUT: infer(batch)}, workload, seconds, workload.judge)


def memory_copy(workload: Workload, seconds: float) -> Figures:
    target = workload.job(0)["input"].copy()
    figures = _repeat(lambda batch: np.copyto(target, batch), workload, seconds, lambda *_: None)
    return figures | {"setting": "one memory copy"}


def _repeat(
    step: Callable[[Array], Any], workload: Workload, seconds: float, judge: Callable[..., Any]
) -> Figures:
    for number in range(3):
        step(workload.job(number)["input"])
    times, faults, end = [], [], time.perf_counter() + seconds
    for number in itertools.count():
        batch, started = workload.job(number)["input"], time.perf_counter()
        if started > end:
            break
        outputs = step(batch)
        times.append(time.perf_counter() - started)
        faults.append(judge(number, outputs))
    return _figures(times, sum(times), workload.rows) | {"failures": _count(faults)}


def _figures(times: list[float], seconds: float, rows: int) -> Figures:
    p50, p99 = (np.percentile(times, [50, 99]) * 1e3).tolist()
    return {"rows_per_s": rows * len(times) / seconds, "p50_ms": p50, "p99_ms": p99}


def _count(faults: list[str | None]) -> dict[str, int]:
    return {fault: faults.count(fault) for fault in set(faults) if fault}
