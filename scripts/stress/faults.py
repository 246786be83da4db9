"""An `after` hook that misbehaves inside a worker once the run puts a file in the pool's folder."""

import itertools
import os
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from trtpool.tensors import Tensors

IN_WORKER = ("wrong", "failed", "leak")
ILLEGAL_ADDRESS = "illegal-address"
EVERY = 100

_STRAY_WRITE = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry stray() {
    .reg .b64 %address;
    mov.u64 %address, 8;
    st.global.u64 [%address], %address;
    ret;
}\0"""

_calls = itertools.count()
_leaked: list[bytes] = []


def after(outputs: Tensors) -> Tensors:
    folder, original = _settings()
    outputs = original(outputs)
    try:
        (folder / ILLEGAL_ADDRESS).unlink()  # Only one worker can win it.
    except FileNotFoundError:
        pass
    else:
        _write_to_illegal_address()
    if next(_calls) % EVERY:
        return outputs
    if (folder / "wrong").exists():
        return {name: np.zeros_like(array) for name, array in outputs.items()}
    if (folder / "failed").exists():
        raise RuntimeError("a planted failure")
    if (folder / "leak").exists() and len(_leaked) < 1000:
        _leaked.append(os.urandom(1 << 10) * (1 << 10))
        os.open(os.devnull, os.O_RDONLY)
    return outputs


@cache
def _settings() -> tuple[Path, Callable[[Tensors], Tensors]]:
    original = os.environ.get("STRESS_AFTER")
    return Path(os.environ["POOL_FOLDER"]), pkgutil.resolve_name(original) if original else dict


def _write_to_illegal_address() -> None:
    """The context is dead afterwards, and the worker finds out at its next CUDA call."""
    from trtpool.backends.cuda import check, cu

    kernel = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(_STRAY_WRITE)), b"stray"))
    check(cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
    cu.cuCtxSynchronize()
