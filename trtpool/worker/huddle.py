"""Keeping the threads that run short batches on one core.

They take turns at the GIL anyway. Passing it between cores wakes an idle one each time, and leaves
Python's objects in the wrong cache, which for a small model costs more than the GPU's work does.
"""

import threading

from trtpool import linux

SHORT_SECONDS = 0.005
"""A batch that takes longer gains nothing, and may be doing work that needs a core of its own."""
STAY_SECONDS = 0.25
"""After this long the threads are let go, and then gather where the kernel has put the first of them.

So two workers cannot be stuck on one core while others are idle.
"""


class _Place(threading.local):
    core: int | None = None


class Huddle:
    def __init__(self) -> None:
        self._cores = linux.allowed_cores()
        self._core, self._until = 0, 0.0
        self._place = _Place()

    def place(self, joins: bool, now: float) -> None:
        """Bring the calling thread in, or let it go. Any thread that it starts while inside stays there."""
        if joins and now > self._until and self._place.core is None:
            self._core, self._until = linux.current_core(), now + STAY_SECONDS
        if (core := self._core if joins and now <= self._until else None) != self._place.core:
            self._place.core = core
            linux.confine(0, self._cores if core is None else {core})
