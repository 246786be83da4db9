"""Decides which thread reads the pool's replies."""

import select
import threading
import time
from collections.abc import Callable

from trtpool import linux
from trtpool.client import interrupts

TICK_SECONDS = 1.0
SPIN_SECONDS = 0.0025 if linux.has_cores_to_spare() else 0.0
"""A caller whose last answer came this fast polls for the next, rather than pay for sleeping and waking."""


class Reader:
    """A thread that waits for a reply reads it itself, which saves handing it over from another.

    The background thread reads for the jobs that nobody is waiting on, and keeps the time-outs.
    """

    def __init__(
        self, descriptor: int, read: Callable[[], bool], tick: Callable[[], float], finish: Callable[[], None]
    ) -> None:
        """`read` returns False once the connection is over. `tick` returns when it is next due."""
        self._descriptor, self._read, self._tick, self._finish = descriptor, read, tick, finish
        self._turn = threading.RLock()
        self._arming = threading.RLock()
        self._needed = 0
        self._is_armed = self._has_leader = self._is_over = False
        self._last_wait = 0.0
        self._due = 0.0
        self._bell = linux.Bell()
        self._background, self._foreground = linux.Poller(), select.poll()
        self._background.register(descriptor, 0)
        self._background.register(self._bell.fileno(), linux.READABLE)
        self._foreground.register(descriptor, select.POLLIN)
        self.thread = threading.Thread(target=self._run, name="trtpool-client", daemon=True)

    def need(self, change: int) -> None:
        """Count the reasons for the background thread to read as soon as a reply comes."""
        with self._arming:
            self._needed += change
            armed = self._needed > 0 and not self._has_leader
            if armed != self._is_armed and not self._is_over:
                self._is_armed = armed
                self._background.modify(self._descriptor, linux.READABLE if armed else 0)

    def tick_by(self, moment: float) -> None:
        if moment < self._due:
            with self._arming:
                if not self._is_over:
                    self._due = moment
                    self._bell.ring()

    def read_now(self) -> bool:
        """Take in what has arrived, unless another thread is doing just that. False when it is over."""
        if self._turn.acquire(blocking=False):
            try:
                return not self._is_over and self._read()
            finally:
                self._turn.release()
        return True

    def lead(self, is_done: Callable[[], bool], deadline: float, may_spin: bool = False) -> bool:
        """Read until `is_done`, the deadline or the end. False, at once, if another thread is reading."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            self._has_leader = True
            if self._is_armed:
                self.need(0)
            now = began = time.monotonic()
            spin_until = now + SPIN_SECONDS if may_spin and self._last_wait < SPIN_SECONDS else 0
            while not (is_done() or self._is_over or now >= deadline):
                # Another thread may end the wait, by cancelling or a time-out; the pool then answers too.
                wait = 0 if now < spin_until else min(deadline - now, TICK_SECONDS)
                if self._foreground.poll(wait * 1000) and not self._read():
                    break
                now = time.monotonic()
            self._last_wait = now - began
            return True
        finally:
            self._has_leader = False
            self._turn.release()
            if self._needed:
                self.need(0)

    def recover(self) -> None:
        if self._turn.acquire(blocking=False):
            self._has_leader = False
        interrupts.release(self._turn, self._arming)
        self.need(0)

    def _run(self) -> None:
        while self.read_now():
            if time.monotonic() >= self._due:
                self._due = float("inf")  # Any deadline that is set while `tick` looks rings the bell.
                due = min(self._tick(), time.monotonic() + TICK_SECONDS)
                with self._arming:
                    self._due = min(self._due, due)
            for descriptor, _ in self._background.poll(max(0.0, self._due - time.monotonic())):
                if descriptor != self._descriptor:
                    self._bell.clear()
        with self._turn, self._arming:
            self._is_over = True
            self.close()
        self._finish()

    def close(self) -> None:
        self._background.close()
        self._bell.close()
