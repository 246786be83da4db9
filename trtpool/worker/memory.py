"""Clients' shared memory, as a worker sees it."""

import io
import mmap
import os
import threading
from typing import TYPE_CHECKING

import numpy as np

from trtpool.protocol import Block

if TYPE_CHECKING:
    from trtpool.backends.cuda import CudaDevice


class Segments:
    """Page-locks each segment on first use, within a budget. Past it, copies to the GPU are only slower.

    The batch waits for that. Locking in the background can take seconds, since lanes that copy from
    memory that is not locked yet keep the driver's own lock from it.
    """

    def __init__(self, device: "CudaDevice | None", budget: int) -> None:
        self._device, self._budget = device, budget
        self._unused: dict[int, io.FileIO] = {}
        self._mapped: dict[int, memoryview] = {}
        self._pinned: set[int] = set()
        self._changed = threading.Condition()

    def add(self, number: int, file: io.FileIO) -> None:
        with self._changed:
            self._unused[number] = file
            self._changed.notify_all()

    def drop(self, number: int) -> None:
        """The supervisor says so only when no batch uses the segment."""
        with self._changed:
            if file := self._unused.pop(number, None):
                file.close()
            elif self._device and number in self._pinned:
                with self._device.active():
                    self._device.unpin(_address(self._mapped[number]))
                self._pinned.remove(number)
                self._budget += len(self._mapped[number])
            self._mapped.pop(number, None)

    def view(self, block: Block) -> memoryview:
        """Call with the device active."""
        number, start, nbytes = block
        return (self._mapped.get(number) or self._first_use(number))[start : start + nbytes]

    def _first_use(self, number: int) -> memoryview:
        with self._changed:
            # The descriptor comes over another socket, and the batch may have overtaken it.
            self._changed.wait_for(lambda: number in self._unused or number in self._mapped)
            if file := self._unused.pop(number, None):
                with file:
                    self._mapped[number] = self._open(number, file.fileno())
            return self._mapped[number]

    def _open(self, number: int, descriptor: int) -> memoryview:
        if not self._device or os.fstat(descriptor).st_size > self._budget:
            return memoryview(mmap.mmap(descriptor, 0))
        # Faulting the pages in first shortens the hold on the driver's lock, which every lane needs.
        memory = memoryview(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        if self._device.pin(_address(memory), len(memory)):
            self._pinned.add(number)
            self._budget -= len(memory)
        return memory

    def close(self) -> None:
        """Leave the device alone from now on: its context is about to go, and unlocks the rest."""
        with self._changed:
            self._device = None


def _address(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data
