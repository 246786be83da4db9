"""Which GPUs there are, asked of the driver itself, so that it works with no CUDA package installed."""

import ctypes
import os
import uuid
from pathlib import Path
from typing import NamedTuple

from trtpool.errors import DeviceError

_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)


class Gpu(NamedTuple):
    number: int
    """Its place among the visible GPUs, from 0, whatever CUDA_VISIBLE_DEVICES calls it."""
    name: str
    uuid: str
    capability: tuple[int, int]
    memory: int


def visible_gpus() -> list[Gpu]:
    """Empty on a machine without one. Raises DeviceError for a GPU that is there but does not answer."""
    driver = _driver()
    if driver is None:
        return []
    count = ctypes.c_int()
    _check(driver, driver.cuDeviceGetCount(ctypes.byref(count)))
    return [_describe(driver, number) for number in range(count.value)]


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports, or None without a GPU."""
    driver = _driver()
    if driver is None:
        return None
    version = ctypes.c_int()
    _check(driver, driver.cuDriverGetVersion(ctypes.byref(version)))
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> ctypes.CDLL | None:
    present = any(Path("/dev").glob("nvidia[0-9]*"))
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if present:
            raise DeviceError(
                f"this machine has an NVIDIA GPU, but its driver cannot be loaded: {error}"
            ) from None
        return None
    status = driver.cuInit(0)
    hidden = status == _NO_DEVICE and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if status and (hidden or not present):
        return None
    _check(driver, status)
    return driver


def _describe(driver: ctypes.CDLL, number: int) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _check(driver, driver.cuDeviceGet(ctypes.byref(device), number))
    _check(driver, driver.cuDeviceGetName(name, len(name), device))
    _check(driver, driver.cuDeviceGetUuid_v2(identity, device))
    _check(driver, driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device))
    for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        _check(driver, driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device))
    label = f"GPU-{uuid.UUID(bytes=identity.raw)}"
    return Gpu(number, name.value.decode(), label, (major.value, minor.value), memory.value)


def _check(driver: ctypes.CDLL, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        raise DeviceError(
            f"the NVIDIA driver answers with error {status} ({(text.value or b'unknown').decode()}). "
            "Run `trtpool doctor`, or set `devices: cpu` to do without the GPU"
        )
