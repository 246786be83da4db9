"""What all workers share, across reloads: the private folder, the sink, and clients' memory."""

import contextlib
import io
import secrets
import shutil
import time
from typing import TYPE_CHECKING

import msgpack
import zmq
from filelock import FileLock, Timeout

from trtpool import address, protocol
from trtpool.errors import OverloadedError
from trtpool.spin import has_message
from trtpool.supervisor.loop import Loop
from trtpool.supervisor.stats import Stats
from trtpool.worker.orders import sink_address

if TYPE_CHECKING:
    from trtpool.supervisor.workers import WorkerSeat

MAX_POOL_SEGMENTS = 16384
"""Every worker maps every segment, and Linux allows a process 65,530 mappings."""


class Site:
    def __init__(self, loop: Loop, cleanup: contextlib.ExitStack) -> None:
        self.loop = loop
        self.stats = Stats()
        self.workers: dict[int, WorkerSeat] = {}
        self.segments: dict[int, io.FileIO] = {}

        _sweep_dead_pools()
        self.folder = address.private_folder() / f"run-{secrets.token_hex(4)}"
        lock = self.folder.with_suffix(".lock")
        cleanup.callback(lock.unlink, missing_ok=True)
        cleanup.enter_context(FileLock(lock))
        self.folder.mkdir()
        cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)

        self.context = zmq.Context()
        self.context.linger = 0
        self.context.set(zmq.MAX_SOCKETS, 16384)
        cleanup.callback(self.context.destroy)
        self._sink = self.context.socket(zmq.PULL)
        self._sink.bind(sink_address(self.folder))
        loop.watch(self._sink.fileno(), self.collect)
        self.collect()

    def collect(self) -> None:
        while has_message(self._sink):
            worker, slot, timing, outcomes = msgpack.unpackb(self._sink.recv(), use_list=False)
            if seat := self.workers.get(worker):
                seat.receive(slot, timing, outcomes, time.monotonic())

    def share(self, number: int, file: io.FileIO) -> None:
        if len(self.segments) >= MAX_POOL_SEGMENTS:
            raise OverloadedError(
                f"the pool's clients hold {MAX_POOL_SEGMENTS} segments of memory between them"
            )
        self.segments[number] = file
        for seat in self.workers.values():
            seat.tell((protocol.SEGMENT, number), file)

    def drop(self, number: int) -> None:
        del self.segments[number]  # The file closes once no outbox holds it either.
        for seat in self.workers.values():
            seat.tell((protocol.DROP, number))


def _sweep_dead_pools() -> None:
    for folder in address.private_folder().glob("run-*/"):
        lock = folder.with_suffix(".lock")
        with contextlib.suppress(Timeout), FileLock(lock, timeout=0):
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
