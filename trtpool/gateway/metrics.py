"""The pool's status, and its GPUs' load, as Prometheus metrics. `nv_` names mean what they do in Triton."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate

import pynvml
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import UnknownMetricFamily as TritonCounter  # a real counter's name gains _total
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from trtpool.gateway.describe import TRITON_STAGES, VERSION, Json

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Family = type[TritonCounter | CounterMetricFamily | GaugeMetricFamily]

_PER_MODEL: list[tuple[Family, str, str, str]] = [
    (TritonCounter, "nv_inference_request_success", "jobs_ok", "Jobs that succeeded"),
    (TritonCounter, "nv_inference_count", "rows", "Rows inferred"),
    (TritonCounter, "nv_inference_exec_count", "batches", "Batches run"),
    (GaugeMetricFamily, "nv_inference_pending_request_count", "queued_jobs", "Jobs waiting for a worker"),
    (GaugeMetricFamily, "trtpool_queued_bytes", "queued_bytes", "Size of the waiting jobs"),
    (GaugeMetricFamily, "trtpool_running_jobs", "running_jobs", "Jobs that workers hold"),
    (GaugeMetricFamily, "trtpool_model_ready", "ready", "1 while the model has a working worker"),
    (CounterMetricFamily, "trtpool_retries", "retries", "Jobs run again after their worker died"),
]
_POOL: list[tuple[Family, str, str, str]] = [
    (GaugeMetricFamily, "trtpool_ready", "ready", "1 while the whole pool is ready"),
    (GaugeMetricFamily, "trtpool_uptime_seconds", "uptime_s", "Time since the pool started"),
    (GaugeMetricFamily, "trtpool_clients", "clients", "Connected clients, gateways included"),
    (CounterMetricFamily, "trtpool_restarts", "restarts", "Workers replaced"),
]
_PER_GPU: list[tuple[str, str, Callable[[object], float]]] = [
    ("nv_gpu_utilization", "GPU use, 0 to 1", lambda g: pynvml.nvmlDeviceGetUtilizationRates(g).gpu / 100),
    ("nv_gpu_memory_total_bytes", "GPU memory", lambda g: pynvml.nvmlDeviceGetMemoryInfo(g).total),
    ("nv_gpu_memory_used_bytes", "GPU memory in use", lambda g: pynvml.nvmlDeviceGetMemoryInfo(g).used),
    ("nv_gpu_power_usage", "GPU power in watts", lambda g: pynvml.nvmlDeviceGetPowerUsage(g) / 1000),
    (
        "nv_gpu_power_limit",
        "GPU power limit in watts",
        lambda g: pynvml.nvmlDeviceGetEnforcedPowerLimit(g) / 1000,
    ),
]
_TRITON_REASONS = {"OverloadedError": "REJECTED", "DeadlineError": "REJECTED", "Cancelled": "CANCELED"}
_TRITON_REASONS |= dict.fromkeys(("JobError", "WorkerCrashError"), "BACKEND")
_BATCH_BOUNDS = [1 << power for power in range(11)]
_MODEL_LABELS = ["model", "version"]


def render(status: Json) -> bytes:
    return generate_latest(_Snapshot(status))


class _Snapshot(Collector):
    def __init__(self, status: Json) -> None:
        self._status = status
        self._models: dict[str, Json] = status["models"]

    def collect(self) -> Iterator[Metric]:
        for kind, name, key, meaning in _POOL:
            yield kind(name, meaning, value=float(self._status[key]))
        for kind, name, key, meaning in _PER_MODEL:
            family = kind(name, meaning, labels=_MODEL_LABELS)
            for model, counters in self._models.items():
                family.add_metric([model, VERSION], float(counters[key]))
            yield family
        yield from self._failures()
        yield from self._durations()
        yield self._batch_sizes()
        yield self._workers()
        yield from _gpus({worker["gpu_uuid"] for worker in self._status["workers"] if worker["gpu_uuid"]})

    def _failures(self) -> Iterator[Metric]:
        theirs = TritonCounter(
            "nv_inference_request_failure", "Failed jobs", labels=[*_MODEL_LABELS, "reason"]
        )
        ours = CounterMetricFamily(
            "trtpool_failures", "Failed jobs by error", labels=[*_MODEL_LABELS, "error"]
        )
        for model, counters in self._models.items():
            reasons = dict.fromkeys([*_TRITON_REASONS.values(), "OTHER"], 0)
            for error, count in counters["jobs_failed"].items():
                ours.add_metric([model, VERSION, error], count)
                reasons[_TRITON_REASONS.get(error, "OTHER")] += count
            for reason, count in reasons.items():
                theirs.add_metric([model, VERSION, reason], count)
        yield from (theirs, ours)

    def _durations(self) -> Iterator[Metric]:
        labels = [*_MODEL_LABELS, "stage"]
        histogram = HistogramMetricFamily(
            "trtpool_stage_seconds", "Time that jobs spend in each stage", labels=labels
        )
        for theirs, stage in TRITON_STAGES.items():
            name = f"nv_inference_{theirs.replace('success', 'request')}_duration_us"
            total = TritonCounter(name, f"Microseconds that jobs have spent: {stage}", labels=_MODEL_LABELS)
            for model, counters in self._models.items():
                times = counters["stages"][stage]
                total.add_metric([model, VERSION], round(times["seconds"] * 1e6))
                buckets = _buckets(self._status["bucket_bounds_s"], accumulate(times["buckets"]))
                histogram.add_metric([model, VERSION, stage], buckets, times["seconds"])
            yield total
        yield histogram

    def _batch_sizes(self) -> Metric:
        histogram = HistogramMetricFamily("trtpool_batch_rows", "Rows in each batch", labels=_MODEL_LABELS)
        for model, counters in self._models.items():
            sizes = counters["batch_sizes"]
            counts = [
                sum(n for rows, n in sizes if rows <= bound) for bound in (*_BATCH_BOUNDS, float("inf"))
            ]
            histogram.add_metric(
                [model, VERSION], _buckets(_BATCH_BOUNDS, counts), sum(rows * n for rows, n in sizes)
            )
        return histogram

    def _workers(self) -> Metric:
        family = GaugeMetricFamily("trtpool_workers", "Workers in each state", labels=["device", "state"])
        for labels, count in Counter((str(w["device"]), w["state"]) for w in self._status["workers"]).items():
            family.add_metric(labels, count)
        return family


def _buckets(bounds: Iterable[float], cumulative: Iterable[int]) -> list[tuple[str, float]]:
    return list(zip([*map(floatToGoString, bounds), "+Inf"], cumulative, strict=True))


def _gpus(uuids: set[str]) -> Iterator[Metric]:
    for name, meaning, read in _PER_GPU if uuids else ():
        family = GaugeMetricFamily(name, meaning, labels=["gpu_uuid"])
        for uuid in sorted(uuids):
            # MIG slices and many desktop GPUs lack some readings; the rest of the page still matters.
            with suppress(pynvml.NVMLError):
                family.add_metric([uuid], read(_gpu(uuid)))
        yield family


@cache
def _gpu(uuid: str) -> object:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)
