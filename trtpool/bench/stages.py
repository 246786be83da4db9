"""Where a model's time went between two readings of the pool's status."""

from collections.abc import Mapping
from typing import Any

STAGES = ("queue", "copy_in", "compute", "copy_out", "total")


def between(before: Mapping[str, Any], after: Mapping[str, Any], model: str) -> dict[str, float | None]:
    """Each stage's mean as STAGE_ms, and the mean `batch_rows`. None where nothing ran."""
    old, new = before["models"][model], after["models"][model]
    means = {
        f"{stage}_ms": _mean(old["stages"][stage], new["stages"][stage], "seconds", "count", 1e3)
        for stage in STAGES
    }
    return means | {"batch_rows": _mean(old, new, "rows", "batches")}


def _mean(
    old: Mapping[str, Any], new: Mapping[str, Any], total: str, count: str, scale: float = 1
) -> float | None:
    events = new[count] - old[count]
    return scale * (new[total] - old[total]) / events if events > 0 else None
