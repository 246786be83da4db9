"""One connection to a pool: sends calls, hears the replies, and keeps the time-outs."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from trtpool import errors, protocol
from trtpool.arena import Arena
from trtpool.client import interrupts
from trtpool.client.ledger import NEVER, Call, Ledger
from trtpool.client.links import TcpLink, UnixLink
from trtpool.client.reader import Reader
from trtpool.client.request import Encoder, Request
from trtpool.errors import DeadlineError, PoolError, ProtocolError, UnavailableError
from trtpool.lending import Lender
from trtpool.protocol import INLINE_BYTES, Message
from trtpool.spec import ModelSpec

TIMER_RESOLUTION = 0.002
_INTERRUPTED = "the connection was interrupted in the middle of a message"


class Session:
    def __init__(self, address: str, link: UnixLink | TcpLink) -> None:
        self.address, self.link = address, link
        self.specs: dict[str, ModelSpec] = {}
        self.encoders: dict[str, Encoder] = {}
        self.error: PoolError | None = None
        """Why the session is over."""
        self.is_greeted = self.is_disowned = False
        self.on_progress: Callable[[], None] | None = None
        self._lock = threading.RLock()
        self._progress = threading.Condition(self._lock)
        self._followers = 0
        self._heard_at = time.monotonic()
        self._sending = threading.RLock()
        self._unsent: deque[tuple[Message, Any]] = deque()
        """Messages not sent yet. Sending can block, so it is never done under the lock."""
        self.reader = Reader(link.fileno(), self._read, self._tick, link.close)
        self.ledger = Ledger(self.reader.need)
        self.has_room, self.is_settled = self.ledger.has_room, self.ledger.is_settled
        self.reader.thread.start()
        self._send((protocol.HELLO, protocol.VERSION))

    def try_submit(self, request: Request, call: Call, priority: int) -> bool:
        """False if the client already has all that it may in flight."""
        ledger, plan = self.ledger, request.plan
        ledger.check_size("job", request.nbytes)
        data: Any
        frame = None
        try:
            with self._lock:
                self.check()
                if not ledger.has_room():
                    return False
                data, result = ledger.enter_job(call, request)
                view = ledger.lender.arena.view(call.source) if ledger.lender and call.source else None
            if view is not None:
                request.write(view)
            elif request.nbytes <= INLINE_BYTES:
                data = request.to_bytes()
            elif data is None:
                frame = request.to_frame()
        except BaseException:
            with self._lock:
                ledger.retire(call.id)
            raise
        timeout = None if call.deadline == NEVER else call.deadline - time.monotonic()
        message = protocol.SUBMIT, call.id, plan.model, plan.layout.wire, data, result, timeout, priority
        self._send(message, frame)
        if timeout is not None:
            call.is_sent = True
            self.reader.tick_by(call.deadline)
        return True

    def ask(self, kind: int, call: Call) -> None:
        with self._lock:
            self.check()
            self.ledger.enter(call)
        self._send((kind, call.id))

    def cancel(self, call: Call) -> None:
        if call.id in self.ledger.calls and not self.error:
            call.is_abandoned = True
            self._send((protocol.CANCEL, call.id, False))

    def new_buffer(self, nbytes: int) -> Any:
        self.ledger.check_size("buffer", nbytes)
        with self._lock:
            lender = self.ledger.lender
            return lender.new_buffer(nbytes) if lender else np.empty(nbytes, np.uint8)

    def watch(self, call: Call) -> None:
        """Have the background thread see to this call."""
        with self._lock:
            self.ledger.watch(call)

    def wait(self, is_done: Callable[[], bool], deadline: float = NEVER) -> bool:
        """Block until `is_done`, which must depend on what the pool says. False at the deadline."""
        if not self.reader.lead(lambda: is_done() or self.error is not None, deadline):
            with self._lock:
                self._followers += 1
                self.reader.need(1)
                try:
                    timeout = None if deadline == NEVER else deadline - time.monotonic()
                    self._progress.wait_for(lambda: is_done() or self.error, timeout)
                finally:
                    self._followers -= 1
                    self.reader.need(-1)
        if not is_done():
            self.check()
        return is_done()

    def catch_up(self) -> None:
        """Nobody reads for a caller that is busy elsewhere, so results or a reload may lie unread."""
        if time.monotonic() - self._heard_at > TIMER_RESOLUTION:
            self.reader.read_now()

    def recover(self) -> None:
        """For a caller's thread to call when any exception has left this session's methods."""
        if not self.is_disowned:
            interrupts.release(self._lock, self._sending)
            self.reader.recover()

    def disown(self) -> None:
        """In a forked child, where any lock may be held by a thread that is gone."""
        self.error = UnavailableError("the job belongs to the process that this one was forked from")
        self.is_disowned = True
        self.link.close()
        self.reader.close()

    def check(self) -> None:
        if self.error:
            raise type(self.error)(str(self.error))

    def _send(self, message: Message, attachment: Any = None) -> None:
        self._unsent.append((message, attachment))
        self._flush()

    def _flush(self, wait: bool = True) -> None:
        """The background thread must not wait: a pool that cannot write to us stops reading from us."""
        if not self._sending.acquire(blocking=wait):
            return
        try:
            try:
                while self._unsent:
                    self.link.send(*self._unsent.popleft())
                if not self.link.flush(wait=False) and wait:
                    self.reader.need(1)  # The pool reads on only once its replies have been read.
                    try:
                        self.link.flush(wait=True)
                    finally:
                        self.reader.need(-1)
            finally:
                self._sending.release()
        except (OSError, ValueError) as error:  # ValueError: the descriptor is closed.
            self.reader.read_now()  # The pool may have said why.
            self.end(UnavailableError(f"lost the pool at {self.address}: {error}"))
        except BaseException:
            self.end(UnavailableError(_INTERRUPTED))
            raise

    def _read(self) -> bool:
        try:
            if messages := self.link.receive():
                self._heard_at = time.monotonic()
                with self._lock:
                    for message in messages:
                        self._handle(message)
                    self._notify()
        except OSError as error:
            what = "lost the" if self.is_greeted else "cannot reach a"
            self.end(UnavailableError(f"{what} pool at {self.address}: {error.strerror or error}"))
        except Exception as error:
            self.end(
                ProtocolError(f"what answers at {self.address} is not a pool of this version: {error!r}")
            )
        except BaseException:
            self.end(UnavailableError(_INTERRUPTED))
            raise
        return self.error is None

    def _handle(self, message: Message) -> None:
        ledger = self.ledger
        match message:
            case (protocol.DONE, call_id, wire, data) if call := ledger.calls.get(call_id):
                call.settle(ledger.result(call, wire, data))
                ledger.retire(call_id)
            case (protocol.FAILED, None, kind, text):
                self.end(errors.from_wire(kind, text))
            case (protocol.FAILED, call_id, kind, text) if call := ledger.retire(call_id):
                call.settle(errors.from_wire(kind, text))
            case (protocol.ANSWER, call_id, value) if call := ledger.retire(call_id):
                call.settle(msgpack.unpackb(msgpack.packb(value)))  # Lists, not tuples, as JSON has it.
            case (protocol.WELCOME, first_segment, *limits):
                ledger.max_jobs, ledger.max_bytes, ledger.max_job_bytes = limits
                if self.link.shares_memory:
                    ledger.lender = Lender(Arena(first_segment, self._share, self._drop))
            case (protocol.MODELS, described):
                specs = [ModelSpec.from_wire(fields) for fields in described]
                self.encoders = {spec.name: Encoder(spec) for spec in specs}
                self.specs = {spec.name: spec for spec in specs}
                self.is_greeted = True

    def _share(self, segment: int, file: object) -> None:
        self._unsent.append(((protocol.SEGMENT, segment), file))

    def _drop(self, segment: int) -> None:
        self._unsent.append(((protocol.DROP, segment), None))

    def _notify(self) -> None:
        if self._followers:
            self._progress.notify_all()
        if self.on_progress:
            self.on_progress()

    def _tick(self) -> float:
        now = time.monotonic()
        if (silence := now - self._heard_at) > self.link.silence_seconds:
            self.end(UnavailableError(f"the pool at {self.address} has been silent for {silence:.0f} s"))
        with self._lock:
            timed = [call for call in self.ledger.calls.values() if call.is_sent and call.deadline != NEVER]
            late = [call for call in timed if call.deadline <= now]
            for call in late:
                call.settle(DeadlineError("the job did not finish within its time-out"))
                call.deadline, call.is_abandoned = NEVER, True
                self._unsent.append(((protocol.CANCEL, call.id, True), None))
            if late:
                self._notify()
            if lender := self.ledger.lender:
                lender.take_back()
                lender.arena.trim()
        self._flush(wait=False)
        return max(now + TIMER_RESOLUTION, min((call.deadline for call in timed), default=NEVER))

    def end(self, error: PoolError) -> None:
        with self._lock:
            if self.error:
                return
            self.error = error
            self.link.interrupt()
            self.reader.need(1)
            for call in self.ledger.abandon():
                call.settle(type(error)(str(error)))
            self._notify()
