"""Surviving Ctrl-C, which Python may raise just after a lock is taken, even by a `with` statement."""

import contextlib
from typing import Any


def release(*locks: Any) -> None:
    """Let go of those of these reentrant locks that this thread was left holding."""
    for lock in locks:
        with contextlib.suppress(RuntimeError):
            while True:
                lock.release()
