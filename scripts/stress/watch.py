"""Memory and descriptors over time, and whether they stay flat."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil

Reading = dict[str, float]

GROWTH = 1.1
SLACK = {"MB": 24, "fds": 8}
"""On top of GROWTH: what allocators and reconnecting sockets vary by."""
MIN_READINGS = 8
MIN_JOBS = 4000
"""Memory rises over the first several hundred jobs, until the largest have met in a batch."""


def read(status: Mapping[str, Any], clients: Sequence[int]) -> Reading:
    """Raises psutil.Error if a process has just gone."""
    groups = {
        "supervisor": [status["pid"]],
        "workers": [w["pid"] for w in status["workers"]],
        "clients": clients,
    }
    reading, shared = {}, 0
    for name, pids in groups.items():
        processes = [psutil.Process(pid) for pid in pids]
        memory = [process.memory_info() for process in processes]
        reading[f"{name} MB"] = sum(one.rss - one.shared for one in memory) / 1e6
        reading[f"{name} fds"] = sum(process.num_fds() for process in processes)
        shared += sum(one.shared for one in memory) if name != "clients" else 0
    reading["shared MB"] = shared / 1e6  # Libraries, and the clients' tensors that the pool has mapped.
    if gpus := {worker["gpu_uuid"] for worker in status["workers"] if worker["device"] != "cpu"}:
        reading["GPU MB"] = sum(map(_gpu_bytes, gpus)) / 1e6
    return reading


def _gpu_bytes(uuid: str) -> int:
    import pynvml

    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used
    finally:
        pynvml.nvmlShutdown()


def growth(readings: Sequence[Reading], jobs: int = MIN_JOBS) -> Iterator[str]:
    """What is higher in the run's last quarter than in its second. The first is for warming up."""
    quarter = len(readings) // 4
    for name in readings[0] if len(readings) >= MIN_READINGS else ():
        if name.endswith("MB") and jobs < MIN_JOBS:
            continue
        early, late = (
            statistics.median(reading[name] for reading in part)
            for part in (readings[quarter : 2 * quarter], readings[-quarter:])
        )
        if late > early * GROWTH + SLACK[name.split()[-1]]:
            yield f"{name} grew from {early:,.0f} to {late:,.0f}"


def table(readings: Sequence[Reading], times: Sequence[float], lines: int = 8) -> str:
    names = ["seconds", *readings[0]]
    picks = sorted({round(step * (len(readings) - 1) / (lines - 1)) for step in range(lines)})
    rows = [names, *([f"{value:,.0f}" for value in (times[i], *readings[i].values())] for i in picks)]
    return "\n".join(
        "  ".join(cell.rjust(len(name)) for cell, name in zip(row, names, strict=True)) for row in rows
    )
