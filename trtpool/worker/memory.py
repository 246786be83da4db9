"""Clients' shared memory, as a worker sees it."""

import io
import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from trtpool.protocol import Block

if TYPE_CHECKING:
    from trtpool.backends.cuda import CudaDevice


class Segments:
    """Page-locks each segment on first use, in the background and within a budget.

    Until then, or past the budget, copies to the GPU still work: they are only slower. What is locked is
    a second mapping, which batches use only once it is ready, so no copy meets memory that is half locked.
    """

    def __init__(
        self, device: "CudaDevice | None", budget: int, on_error: Callable[[BaseException], None]
    ) -> None:
        self._device, self._budget, self._on_error = device, budget, on_error
        self._unused: dict[int, io.FileIO] = {}
        self._mapped: dict[int, memoryview] = {}
        self._pinned: dict[int, memoryview] = {}
        self._changed = threading.Condition()
        self._pinner = ThreadPoolExecutor(1, "pinner")

    def add(self, number: int, file: io.FileIO) -> None:
        with self._changed:
            self._unused[number] = file
            self._changed.notify_all()

    def drop(self, number: int) -> None:
        """The supervisor says so only when no batch uses the segment."""
        with self._changed:
            if file := self._unused.pop(number, None):
                file.close()
            else:
                del self._mapped[number]
                if self._device:
                    self._pinner.submit(self._on_device, self._unpin, self._device, number)

    def view(self, block: Block) -> memoryview:
        number, start, nbytes = block
        return (self._mapped.get(number) or self._first_use(number))[start : start + nbytes]

    def _first_use(self, number: int) -> memoryview:
        with self._changed:
            # The descriptor comes over another socket, and the batch may have overtaken it.
            self._changed.wait_for(lambda: number in self._unused or number in self._mapped)
            if file := self._unused.pop(number, None):
                self._mapped[number] = _map(file)
                if self._device:
                    self._pinner.submit(self._on_device, self._pin, self._device, number, file)
                else:
                    file.close()
            return self._mapped[number]

    def _on_device(self, step: Callable[..., None], device: "CudaDevice", *arguments: object) -> None:
        try:
            with device.active():
                step(device, *arguments)
        except BaseException as error:
            self._on_error(error)

    def _pin(self, device: "CudaDevice", number: int, file: io.FileIO) -> None:
        with file:
            if number not in self._mapped or os.fstat(file.fileno()).st_size > self._budget:
                return
            # Faulting the pages in first shortens the hold on the driver's lock, which every lane needs.
            memory = _map(file, mmap.MAP_POPULATE)
        if device.pin(np.frombuffer(memory, np.uint8).ctypes.data, len(memory)):
            self._budget -= len(memory)
            self._pinned[number] = memory
            with self._changed:
                if number in self._mapped:
                    self._mapped[number] = memory

    def _unpin(self, device: "CudaDevice", number: int) -> None:
        if memory := self._pinned.pop(number, None):
            device.unpin(np.frombuffer(memory, np.uint8).ctypes.data)
            self._budget += len(memory)

    def close(self) -> None:
        self._pinner.shutdown(cancel_futures=True)


def _map(file: io.FileIO, flags: int = 0) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | flags))
