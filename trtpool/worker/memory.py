"""Clients' shared memory, as a worker sees it."""

import io
import mmap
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

    Until then, or past the budget, copies to the GPU still work: they are only slower.
    """

    def __init__(
        self, device: "CudaDevice | None", budget: int, on_error: Callable[[BaseException], None]
    ) -> None:
        self._device, self._budget, self._on_error = device, budget, on_error
        self._mapped: dict[int, memoryview] = {}
        self._used: dict[int, memoryview] = {}
        self._pinned: dict[int, int] = {}
        self._changed = threading.Condition()
        self._pinner = ThreadPoolExecutor(1, "pinner")

    def add(self, number: int, file: io.FileIO) -> None:
        with file, self._changed:
            self._mapped[number] = memoryview(mmap.mmap(file.fileno(), 0))
            self._changed.notify_all()

    def drop(self, number: int) -> None:
        """The supervisor says so only when no batch uses the segment."""
        with self._changed:
            memory = self._mapped.pop(number)
            if self._used.pop(number, None) is not None:
                self._in_background(self._unpin, number, memory)

    def view(self, block: Block) -> memoryview:
        number, start, nbytes = block
        memory = self._used.get(number)
        return (self._first_use(number) if memory is None else memory)[start : start + nbytes]

    def _first_use(self, number: int) -> memoryview:
        with self._changed:
            # The descriptor comes over another socket, and the batch may have overtaken it.
            self._changed.wait_for(lambda: number in self._mapped)
            if number not in self._used:
                self._used[number] = self._mapped[number]
                self._in_background(self._pin, number, self._used[number])
            return self._used[number]

    def _in_background(
        self, step: Callable[["CudaDevice", int, memoryview], None], number: int, memory: memoryview
    ) -> None:
        def run(device: "CudaDevice") -> None:
            try:
                with device.active():
                    step(device, number, memory)
            except BaseException as error:
                self._on_error(error)

        if self._device:
            self._pinner.submit(run, self._device)

    def _pin(self, device: "CudaDevice", number: int, memory: memoryview) -> None:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        if number in self._used and len(memory) <= self._budget and device.pin(address, len(memory)):
            self._pinned[number] = address
            self._budget -= len(memory)

    def _unpin(self, device: "CudaDevice", number: int, memory: memoryview) -> None:
        if number in self._pinned:
            device.unpin(self._pinned.pop(number))
            self._budget += len(memory)

    def close(self) -> None:
        self._pinner.shutdown(cancel_futures=True)
