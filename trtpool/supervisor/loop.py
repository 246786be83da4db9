"""The supervisor's event loop. At tens of thousands of jobs a second, asyncio would be most of the cost."""

import contextlib
import signal
import socket
from collections.abc import Callable, Iterable

from trtpool import linux


class Loop:
    def __init__(self) -> None:
        self._poller = linux.Poller()
        self._handlers: dict[int, Callable[[], object]] = {}
        self.signals: list[int] = []
        """Handlers only note a signal here; the main loop acts on it."""

    def watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, linux.READABLE)

    def wait_for(self, descriptor: int, events: int) -> None:
        self._poller.modify(descriptor, events)

    def forget(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def poll(self, seconds: float) -> bool:
        """Run the handler of each descriptor that is ready. True if there were any."""
        events = self._poller.poll(seconds)
        for descriptor, _ in events:
            if handler := self._handlers.get(descriptor):
                handler()
        return bool(events)

    def catch(self, numbers: Iterable[int]) -> None:
        self._wakeup = reader, writer = socket.socketpair()
        reader.setblocking(False)
        writer.setblocking(False)

        def drain() -> None:
            with contextlib.suppress(BlockingIOError):
                reader.recv(4096)

        self.watch(reader.fileno(), drain)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda number, _: self.signals.append(number))
