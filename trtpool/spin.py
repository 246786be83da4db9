"""Staying awake between jobs.

Waking an idle core takes 20 to 50 microseconds, and one job's round trip would wake nine. Where cores
are plentiful, a thread that has just had work polls for more for a moment. An idle pool never spins.
"""

import os
from typing import Any

import zmq

from trtpool import linux

SECONDS = 0.005
"""Longer than a lone caller's round trip through a gateway."""

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def has_message(socket: Any) -> bool:
    """A ZeroMQ descriptor signals only a change, so its handler must read until this is False."""
    return bool(socket.get(_EVENTS) & _POLLIN)


class Companion:
    """ZeroMQ's I/O thread, which every message passes and which cannot spin.

    While another thread spins, this one is kept on the same core, where it runs as soon as that yields.
    It is the thread of the process's first ZeroMQ context.
    """

    def __init__(self) -> None:
        self._threads: list[int] = []
        self._cores = linux.allowed_cores()
        self._core: int | None = None

    def give_way(self) -> None:
        """One turn of a spinning loop."""
        core = linux.current_core()
        if core != self._core:
            self._move(core)
        os.sched_yield()

    def release(self) -> None:
        if self._core is not None:
            self._move(None)

    def _move(self, core: int | None) -> None:
        self._core = core
        self._threads = self._threads or linux.threads_named("ZMQbg/IO/0")[:1]
        for thread in self._threads:
            linux.confine(thread, self._cores if core is None else {core})
