"""Running totals for each model. They outlive workers and reloads."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from trtpool.supervisor.jobs import Batch, Job

BUCKET_BOUNDS = tuple(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5))
"""In seconds, from 0.1 ms to 50 s."""


class Histogram:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.buckets = [0] * (len(BUCKET_BOUNDS) + 1)

    def add(self, seconds: float, count: int = 1) -> None:
        self.seconds += seconds * count
        self.buckets[bisect_left(BUCKET_BOUNDS, seconds)] += count

    def describe(self) -> dict[str, Any]:
        return {"count": sum(self.buckets), "seconds": self.seconds, "buckets": self.buckets}


class ModelStats:
    def __init__(self) -> None:
        self.rows = self.retries = 0
        self.last_job = 0.0
        self.failed: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        self.total, self.queue = Histogram(), Histogram()
        self.stages = {stage: Histogram() for stage in ("copy_in", "compute", "copy_out")}

    def count_job(self, job: Job, now: float) -> None:
        self.last_job = now
        if job.error:
            self.failed[type(job.error).__name__] += 1
        else:
            self.rows += job.form.rows
            self.total.add(now - job.arrived)
            self.queue.add(job.started - job.arrived)

    def count_batch(self, batch: Batch, timing: Sequence[float]) -> None:
        """Each job in the batch spent the whole of each stage there."""
        self.batch_sizes[batch.rows] += 1
        for histogram, seconds in zip(self.stages.values(), timing, strict=True):
            histogram.add(seconds, len(batch.parts))

    def describe(self) -> dict[str, Any]:
        stages = {"total": self.total, "queue": self.queue, **self.stages}
        return {
            "jobs_ok": sum(self.total.buckets),
            "jobs_failed": dict(self.failed),
            "rows": self.rows,
            "batches": self.batch_sizes.total(),
            "retries": self.retries,
            "last_job_at": self.last_job and time.time() - (time.monotonic() - self.last_job),
            "batch_sizes": sorted(self.batch_sizes.items()),
            "stages": {stage: histogram.describe() for stage, histogram in stages.items()},
        }


class Stats:
    def __init__(self) -> None:
        self.models: defaultdict[str, ModelStats] = defaultdict(ModelStats)
        self.restarts = 0
