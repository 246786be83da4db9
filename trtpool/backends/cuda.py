"""A worker's CUDA context, and the memory that lives in it."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from trtpool.errors import DeviceError
from trtpool.tensors import Array

try:
    from cuda.bindings import driver as cu
except ImportError as missing:
    raise DeviceError(f"{missing}; install `trtpool[tensorrt]` or `trtpool[rtx]`") from None

__all__ = ["CudaDevice", "DeviceBuffer", "PinnedBuffer", "address_of", "check", "cu"]


def check(result: tuple[Any, ...]) -> Any:
    """Unwrap what a cuda.bindings call returns: (status,) or (status, value, ...)."""
    if result[0]:
        raise DeviceError(f"a CUDA call failed with {result[0].name}")
    return None if len(result) == 1 else result[1] if len(result) == 2 else result[1:]


def address_of(array: Array) -> int:
    return array.ctypes.data


class _Pushed:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._context.push()

    def __exit__(self, *exception: object) -> None:
        self._context.pop()


class CudaDevice:
    """One GPU with a context of its own, which is detached on every way out of the `with` block."""

    current: ClassVar["CudaDevice"]
    """The one this process has open."""

    def __init__(self, number: int, spins: bool = True) -> None:
        """With `spins`, every thread that waits for the GPU takes a core to do so."""
        self._number, self.spins = number, spins
        self._cleanup = contextlib.ExitStack()
        self.has_urgent_work = False
        self.turn = 0
        """Graphs launched since the one that found the GPU idle."""
        self.waiting: set[object] = set()
        """The streams that some thread is waiting for."""

    def __enter__(self) -> Self:
        try:
            import pycuda.driver as cuda
        except ImportError as error:
            raise DeviceError(f"cannot load PyCUDA ({error}); run `trtpool doctor`") from None
        try:
            cuda.init()
            device = cuda.Device(self._number)
            self._context = device.make_context(cuda.ctx_flags.SCHED_YIELD)
        except cuda.Error as error:
            raise DeviceError(f"cannot open GPU {self._number}: {error}; run `trtpool doctor`") from None
        self._context.pop()  # make_context pushed it, and PyCUDA aborts at exit over a pushed context.
        self.name: str = device.name()
        self.capability: tuple[int, int] = device.compute_capability()
        CudaDevice.current = self
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            with self.active():
                self._cleanup.close()
        finally:
            self._context.detach()

    def active(self) -> "_Pushed":
        return _Pushed(self._context)

    def before_detach(self, release: Callable[[], None]) -> None:
        """TensorRT's objects crash if they are destroyed after their context."""
        self._cleanup.callback(release)

    def free_memory(self) -> int:
        return int(check(cu.cuMemGetInfo())[0])

    def pin(self, address: int, nbytes: int) -> bool:
        """Page-lock host memory, so that copies from it are fast and asynchronous. False if refused."""
        return not cu.cuMemHostRegister(address, nbytes, 0)[0]

    def unpin(self, address: int) -> None:
        check(cu.cuMemHostUnregister(address))


class DeviceBuffer:
    """GPU memory that grows when it must, and goes with its context."""

    def __init__(self) -> None:
        self.address = 0
        self.capacity = 0

    def reserve(self, nbytes: int) -> bool:
        """Make room for `nbytes`. True if the buffer moved, which loses its contents."""
        if self.address and nbytes <= self.capacity:
            return False
        capacity = max(nbytes, self.capacity * 3 // 2, 256)
        self.release()
        self.address, self.capacity = self._allocate(capacity), capacity
        return True

    def release(self) -> None:
        if self.address:
            self._free()
        self.address = self.capacity = 0

    def _allocate(self, nbytes: int) -> int:
        return int(check(cu.cuMemAlloc(nbytes)))

    def _free(self) -> None:
        cu.cuMemFree(self.address)


class PinnedBuffer(DeviceBuffer):
    """The same in page-locked host memory, which `array` shows as bytes."""

    array: Array

    def _allocate(self, nbytes: int) -> int:
        address = int(check(cu.cuMemHostAlloc(nbytes, 0)))
        self.array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
        return address

    def _free(self) -> None:
        cu.cuMemFreeHost(self.address)
