"""Hooks that turn CPU workers into simulated GPUs with a fixed service time."""

import os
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


def equal(inputs: Any) -> Any:
    time.sleep(SERVICE_SECONDS)
    return inputs


def unequal(inputs: Any) -> Any:
    time.sleep(SERVICE_SECONDS * (SLOWER if _is_first_worker() else 1))
    return inputs


@cache
def _is_first_worker() -> bool:
    try:
        (Path(os.environ["POOL_FOLDER"]) / "slow-worker").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
