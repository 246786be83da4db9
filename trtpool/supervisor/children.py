"""Child processes: start one, hear from it, and put another in its place when it is gone."""

import contextlib
import io
import signal
from collections.abc import Callable
from multiprocessing.context import SpawnProcess
from typing import Any, Literal

import msgpack

from trtpool import errors, linux, protocol
from trtpool.channel import Channel
from trtpool.errors import PoolError
from trtpool.logs import log
from trtpool.protocol import Message
from trtpool.supervisor.loop import Loop
from trtpool.supervisor.spawn import describe_exit, spawn

FROZEN_SECONDS = 1.0
BROKEN_GRACE_SECONDS = 0.5
EXIT_GRACE_SECONDS = 10.0
FIRST_BACKOFF_SECONDS = 0.25
RETIRE_AFTER_FAILURES = 5
RETIRED_RETRY_SECONDS = 60.0

State = Literal["waiting", "starting", "ready", "stopping", "retired", "stopped"]


class Seat:
    """A place for one child. Subclasses say what runs in it, and what follows from its coming and going."""

    def __init__(self, loop: Loop, name: str, log_style: str, start_seconds: float) -> None:
        self.name = name
        self.state: State = "waiting"
        self.restarts = 0
        self.error: PoolError | None = None
        """Why the last child ended, if it was not asked to."""
        self.failures = 0
        """How many children in a row have ended before they were ready."""
        self.was_frozen = False
        self._loop, self._log_style, self._start_seconds = loop, log_style, start_seconds
        self._process: SpawnProcess | None = None
        self._channel: Channel | None = None
        self.is_wanted, self._was_ready = True, False
        self._cause: PoolError | None = None
        self._start_at = self._now = 0.0
        self._kill_at = self._frozen_at = float("inf")

    def body(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """The child's main function, which gets a Channel and then these arguments."""
        raise NotImplementedError

    def on_start(self) -> None: ...

    def on_ready(self, *report: Any) -> None: ...

    def on_leaving(self) -> None:
        """The child is on its way out, though it may still be running."""

    def on_exit(self) -> None:
        """The child is dead and reaped."""

    def ask_to_stop(self) -> None:
        assert self._process
        self._process.terminate()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def tend(self, now: float) -> None:
        """Bring the seat one step closer to what is wanted of it."""
        self._now = now
        if self._process and self._process.exitcode is not None:
            self._bury(self._process.exitcode)
        if self._process is None:
            if not self.is_wanted:
                self.state = "stopped"
            elif now >= self._start_at:
                self._start()
            return
        assert self._process.pid
        self._frozen_at = min(self._frozen_at, now) if linux.is_stopped(self._process.pid) else float("inf")
        if now - self._frozen_at >= FROZEN_SECONDS:
            self.was_frozen = True
            self.kill("was stopped by a signal")
        elif now >= self._kill_at and self.state == "starting":
            self.kill(f"was not ready within timeouts.start ({self._start_seconds:g} s)")
        elif now >= self._kill_at:
            self.kill("did not exit in time")

    def stop(self, grace: float) -> None:
        if self.is_wanted and self._process:
            self.ask_to_stop()
            self._leave(grace)
        self.is_wanted = False

    def kill(self, reason: str) -> None:
        if self._process:
            self._cause = self._cause or PoolError(reason)
            self._process.kill()
            self._leave(float("inf"))

    def postpone(self, error: PoolError) -> None:
        """Count a failed start, and wait longer before each next one."""
        self.error = error
        self.failures += 1
        retired = self.failures >= RETIRE_AFTER_FAILURES
        if self.failures == RETIRE_AFTER_FAILURES:
            log.error(
                "%s is retired after %d failed starts; it is tried again every minute",
                self.name,
                self.failures,
            )
        self.state = "retired" if retired else "waiting"
        self._start_at = self._now + (
            RETIRED_RETRY_SECONDS if retired else FIRST_BACKOFF_SECONDS * 2 ** (self.failures - 1)
        )

    def tell(self, message: Message, file: io.FileIO | None = None) -> None:
        if self._channel:
            with contextlib.suppress(OSError):  # It is dying, which `tend` will see.
                if not self._channel.send(msgpack.packb(message), file):
                    self._loop.wait_for(self._channel.fileno(), linux.READABLE | linux.WRITABLE)

    def _start(self) -> None:
        try:
            self._process, self._channel = spawn(self.name, self._log_style, *self.body())
        except OSError as error:
            self.postpone(PoolError(f"could not be started: {error}"))
            return
        self._loop.watch(self._channel.fileno(), self._listen)
        self.state, self._kill_at, self._frozen_at = "starting", self._now + self._start_seconds, float("inf")
        self._cause, self._was_ready, self.was_frozen = None, False, False
        self.on_start()

    def _listen(self) -> None:
        assert self._channel
        try:
            messages = self._channel.receive()
        except OSError:
            self._hang_up()
            self._leave(EXIT_GRACE_SECONDS)
            return
        with contextlib.suppress(OSError):
            if self._channel.flush():
                self._loop.wait_for(self._channel.fileno(), linux.READABLE)
        for kind, *arguments in messages:
            if kind == protocol.READY and self.state == "starting":
                self.state, self._was_ready, self._kill_at, self.failures = "ready", True, float("inf"), 0
                self.on_ready(*arguments)
            elif kind == protocol.BROKEN:
                self._cause = self._cause or errors.from_wire(*arguments)
                self._leave(BROKEN_GRACE_SECONDS)

    def _leave(self, grace: float) -> None:
        if self.state != "stopping":
            self.state, self._kill_at = "stopping", self._now + grace
            self.on_leaving()

    def _hang_up(self) -> None:
        if self._channel:
            self._loop.forget(self._channel.fileno())
            self._channel.close()
            self._channel = None

    def _bury(self, code: int) -> None:
        assert self._process
        if self._channel:
            self._listen()  # Its last words.
        self._leave(0)
        self._hang_up()
        self._process.close()
        self._process = None
        ending = describe_exit(code)
        self.state = "waiting"
        if self.is_wanted:
            self.restarts += 1
            self.error = self._cause or PoolError(ending)
            log.warning("%s is gone: %s", self.name, self.error)
            if not self._was_ready:
                self.postpone(self.error)
        elif code in (0, -signal.SIGTERM):  # A child that has only just started has no handler yet.
            log.info("%s %s", self.name, ending)
        else:
            log.warning("%s did not stop cleanly: %s", self.name, self._cause or ending)
        self.on_exit()
