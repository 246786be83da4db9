"""A hook on the `affine` model that does what a job's first number asks. It runs in the pool's folder."""

import ctypes
import enum
import os
import signal
import time
from pathlib import Path

import numpy as np


class Act(enum.IntEnum):
    HOLD = 1000
    NOTE = enum.auto()
    CRASH = enum.auto()
    HANG = enum.auto()
    EXHAUST_HOST = enum.auto()
    EXHAUST_GPU = enum.auto()
    HOARD_GPU = enum.auto()
    RUIN_CUDA = enum.auto()
    RUIN_CUDA_AND_RAISE = enum.auto()
    RAISE_ODD_TEXT = enum.auto()


def job(act, tag=0, rows=1):
    return np.tile(np.array([act, tag, 0, 0], np.float32), (rows, 1))


def name_input(inputs):
    return {"x": inputs["input"]}


def count_cores(outputs):
    return {"cores": [len(os.sched_getaffinity(0))]}


def obey(outputs):
    act, tag = (int(value) for value in (outputs["y"][0, :2] - 1) / 2)
    match act:
        case Act.HOLD:
            Path(f"held-{tag}-by-{os.getpid()}").touch()
            while not Path(f"release-{tag}").exists():
                time.sleep(0.005)
        case Act.NOTE:
            with Path("notes").open("a") as notes:
                notes.write(f"{tag}\n")
        case Act.CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        case Act.HANG:
            Path(f"held-{tag}-by-{os.getpid()}").touch()
            ctypes.PyDLL(None).sleep(1000)  # Native code that keeps the GIL.
        case Act.EXHAUST_HOST:
            np.empty(1 << 60, np.uint8)
        case Act.EXHAUST_GPU:
            from trtpool.backends.cuda import DeviceBuffer

            DeviceBuffer().reserve(1 << 42)
        case Act.HOARD_GPU:
            from trtpool.backends.cuda import cu

            for power in range(36, 7, -1):
                while not cu.cuMemAlloc(1 << power)[0]:
                    pass
        case Act.RUIN_CUDA | Act.RUIN_CUDA_AND_RAISE:
            from scripts.stress.faults import _write_to_illegal_address

            _write_to_illegal_address()
            if act == Act.RUIN_CUDA_AND_RAISE:
                raise RuntimeError("the kernel failed")
        case Act.RAISE_ODD_TEXT:
            raise ValueError(os.fsdecode(b"caf\xe9.jpg"))
    return outputs
