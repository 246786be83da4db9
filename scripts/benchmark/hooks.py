"""Hooks that turn CPU workers into simulated GPUs with a fixed service time."""

import os
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any

SIMULATED_GPUS = 8
SERVICE_SECONDS = 0.01
SLOWER = 3

SUMMED_RATES = {
    "equal": SIMULATED_GPUS / SERVICE_SECONDS,
    "unequal": (SIMULATED_GPUS - 1 + 1 / SLOWER) / SERVICE_SECONDS,
}


class _Device:
    """Like a GPU, it runs what its lanes have queued back to back."""

    def __init__(self) -> None:
        self._lock, self._free_at = threading.Lock(), 0.0

    def run(self, seconds: float) -> None:
        with self._lock:
            self._free_at = done_at = max(self._free_at, time.monotonic()) + seconds
        time.sleep(max(0, done_at - time.monotonic()))


_device, _choosing = _Device(), threading.Lock()


def equal(inputs: Any) -> Any:
    _device.run(SERVICE_SECONDS)
    return inputs


def unequal(inputs: Any) -> Any:
    with _choosing:
        is_slow = _is_first_worker()
    _device.run(SERVICE_SECONDS * (SLOWER if is_slow else 1))
    return inputs


@cache
def _is_first_worker() -> bool:
    try:
        (Path(os.environ["POOL_FOLDER"]) / "slow-worker").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
