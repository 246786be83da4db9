"""One connection to a pool: its jobs in flight, their memory and their time-outs."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from trtpool import errors, protocol
from trtpool.arena import Arena
from trtpool.client.lending import Lender
from trtpool.client.links import TcpLink, UnixLink
from trtpool.client.reader import Reader
from trtpool.client.request import Encoder, Plan, Request, decode
from trtpool.errors import DeadlineError, InputError, PoolError, ProtocolError, UnavailableError
from trtpool.protocol import INLINE_BYTES, Block, Message
from trtpool.spec import ModelSpec
from trtpool.tensors import parse_layout

NEVER = math.inf
TIMER_RESOLUTION = 0.002


@dataclass(slots=True, eq=False)
class Call:
    """A job or a question. It stays in flight until the pool answers, even after its caller has given up."""

    settle: Callable[[Any], None]
    """Gets the result or a PoolError; possibly more than once, and then the first counts."""
    deadline: float = NEVER
    is_watched: bool = False
    """Whether it relies on the background thread."""
    is_sent: bool = False
    is_abandoned: bool = False
    id: int = -1
    plan: Plan | None = None
    nbytes: int = 0
    source: Block | None = None
    target: Block | None = None
    buffer: object = None
    """A lent input, kept alive while workers may read it."""


class Session:
    def __init__(self, address: str, link: UnixLink | TcpLink) -> None:
        self.address, self.link = address, link
        self.specs: dict[str, ModelSpec] = {}
        self.encoders: dict[str, Encoder] = {}
        self.error: PoolError | None = None
        """Why the session is over. Its memory is then abandoned, never reused: workers may still write."""
        self.is_greeted = False
        self.calls: dict[int, Call] = {}
        self.on_progress: Callable[[], None] | None = None
        self._ids = itertools.count()
        self._lock = threading.RLock()
        self._progress = threading.Condition(self._lock)
        self._followers = self._nbytes = self._max_jobs = self._max_bytes = self.max_job_bytes = 0
        self._heard_at = time.monotonic()
        self._lender: Lender | None = None
        self._sending = threading.Lock()
        self._unsent: deque[tuple[Message, Any]] = deque()
        """Messages not sent yet. Sending can block, so it is never done under the lock."""
        self.reader = Reader(link.fileno(), self._read, self._tick, link.close)
        self.reader.thread.start()
        self._send((protocol.HELLO, protocol.VERSION))

    def has_room(self) -> bool:
        return len(self.calls) < self._max_jobs and self._nbytes < self._max_bytes

    def is_settled(self) -> bool:
        """Whether no caller is waiting for anything."""
        return all(call.is_abandoned for call in list(self.calls.values()))

    def try_submit(self, request: Request, call: Call, priority: int) -> bool:
        """False if the client already has all that it may in flight."""
        plan, nbytes = request.plan, request.nbytes
        room = plan.result_bytes if INLINE_BYTES < plan.result_bytes <= self.max_job_bytes else 0
        if nbytes > self.max_job_bytes:
            raise InputError(f"the job has {nbytes} bytes, more than limits.job_bytes ({self.max_job_bytes})")
        data: Any = None
        try:
            with self._lock:
                if not (self.has_room() or self.error):
                    return False
                call.plan, call.nbytes = plan, nbytes + room
                self._register(call)
                if lender := self._lender:
                    call.target = lender.allocate(room) if room else None
                    if nbytes > INLINE_BYTES:
                        data = self._find_place(request, call, lender)
                view = lender.arena.view(call.source) if lender and call.source else None
            frame = None
            if view is not None:
                request.write(view)
            elif nbytes <= INLINE_BYTES:
                data = request.to_bytes()
            elif data is None:
                request.write(frame := np.empty(nbytes, np.uint8))
        except BaseException:
            with self._lock:
                self._retire(call.id)
            raise
        timeout = None if call.deadline == NEVER else call.deadline - time.monotonic()
        result = call.target if self._lender else room
        self._send(
            (protocol.SUBMIT, call.id, plan.model, plan.layout.wire, data, result, timeout, priority), frame
        )
        if timeout is not None:
            call.is_sent = True
            self.reader.tick_by(call.deadline)
        return True

    def _find_place(self, request: Request, call: Call, lender: Lender) -> Block:
        if isinstance(request.content, dict) and len(request.content) == 1:
            (array,) = request.content.values()
            if block := lender.locate(array):
                call.buffer = array
                return block
        call.source = lender.allocate(request.nbytes)
        return call.source

    def ask(self, kind: int, call: Call) -> None:
        with self._lock:
            self._register(call)
        self._send((kind, call.id))

    def cancel(self, call: Call) -> None:
        if call.id in self.calls:
            call.is_abandoned = True
            self._send((protocol.CANCEL, call.id, False))

    def new_buffer(self, nbytes: int) -> Any:
        if nbytes > self.max_job_bytes:
            raise InputError(
                f"a buffer of {nbytes} bytes is more than limits.job_bytes ({self.max_job_bytes})"
            )
        with self._lock:
            return self._lender.new_buffer(nbytes) if self._lender else np.empty(nbytes, np.uint8)

    def watch(self, call: Call) -> None:
        """Have the background thread see to this call."""
        with self._lock:
            if not call.is_watched and call.id in self.calls:
                call.is_watched = True
                self.reader.need(1)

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

    def check(self) -> None:
        if self.error:
            raise type(self.error)(str(self.error))

    def _register(self, call: Call) -> None:
        self.check()
        call.id = next(self._ids)
        self.calls[call.id] = call
        self._nbytes += call.nbytes
        if call.is_watched:
            self.reader.need(1)

    def _retire(self, call_id: int) -> Call | None:
        if call := self.calls.pop(call_id, None):
            self._nbytes -= call.nbytes
            call.buffer = None
            for block in (call.source, call.target):
                if block and self._lender:
                    self._lender.arena.free(block)
            if call.is_watched:
                self.reader.need(-1)
        return call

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
            self.end(UnavailableError("the connection was interrupted in the middle of a message"))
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
            self.end(UnavailableError("the connection was interrupted in the middle of a message"))
            raise
        return self.error is None

    def _handle(self, message: Message) -> None:
        kind = message[0]
        if kind == protocol.DONE:
            _, call_id, wire, data = message
            if (call := self.calls.get(call_id)) and call.plan:
                layout = parse_layout(wire)
                call.plan.result_bytes = max(call.plan.result_bytes, layout.nbytes)
                if data is None and self._lender and call.target:
                    block, call.target = call.target, None
                    call.settle(layout.views(self._lender.keep_result(block, layout.nbytes)))
                else:
                    call.settle(decode(wire, data))
                self._retire(call_id)
        elif kind == protocol.FAILED and message[1] is None:
            self.end(errors.from_wire(*message[2:]))
        elif kind in (protocol.FAILED, protocol.ANSWER):
            if call := self._retire(message[1]):
                call.settle(_plain(message[2]) if kind == protocol.ANSWER else errors.from_wire(*message[2:]))
        elif kind == protocol.WELCOME:
            _, first_segment, self._max_jobs, self._max_bytes, self.max_job_bytes = message
            if self.link.shares_memory:
                self._lender = Lender(
                    Arena(
                        first_segment,
                        share=lambda number, file: self._unsent.append(((protocol.SEGMENT, number), file)),
                        drop=lambda number: self._unsent.append(((protocol.DROP, number), None)),
                    )
                )
        elif kind == protocol.MODELS:
            specs = [ModelSpec.from_wire(fields) for fields in message[1]]
            self.encoders = {spec.name: Encoder(spec) for spec in specs}
            self.specs = {spec.name: spec for spec in specs}
            self.is_greeted = True

    def _notify(self) -> None:
        if self._followers:
            self._progress.notify_all()
        if self.on_progress:
            self.on_progress()

    def _tick(self) -> float:
        now = time.monotonic()
        if now - self._heard_at > self.link.silence_seconds:
            self.end(
                UnavailableError(
                    f"the pool at {self.address} has been silent for {now - self._heard_at:.0f} s"
                )
            )
        with self._lock:
            timed = [call for call in self.calls.values() if call.is_sent and call.deadline != NEVER]
            late = [call for call in timed if call.deadline <= now]
            for call in late:
                call.settle(DeadlineError("the job did not finish within its time-out"))
                call.deadline, call.is_abandoned = NEVER, True
                self._unsent.append(((protocol.CANCEL, call.id, True), None))
            if late:
                self._notify()
            if self._lender and not self.error:
                self._lender.take_back()
                self._lender.arena.trim()
        self._flush(wait=False)
        return max(now + TIMER_RESOLUTION, min((call.deadline for call in timed), default=NEVER))

    def end(self, error: PoolError) -> None:
        with self._lock:
            if self.error:
                return
            self.error, self._lender = error, None
            self.link.interrupt()
            self.reader.need(1)
            calls, self.calls = self.calls, {}
            for call in calls.values():
                call.settle(type(error)(str(error)))
            self._notify()


def _plain(value: Any) -> Any:
    """With lists where the wire has tuples, as JSON would have it."""
    return msgpack.unpackb(msgpack.packb(value))
