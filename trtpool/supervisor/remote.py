"""One client on another machine."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgpack
import zmq

from trtpool import payload, protocol
from trtpool.arena import Arena
from trtpool.errors import PoolError, ProtocolError
from trtpool.lending import Lender
from trtpool.protocol import Block
from trtpool.supervisor.desk import Desk
from trtpool.supervisor.jobs import Job
from trtpool.supervisor.peers import Peer
from trtpool.supervisor.site import Site
from trtpool.tensors import parse_layout

if TYPE_CHECKING:
    from trtpool.supervisor.router import Router


@dataclass(slots=True)
class Arrival:
    peer: "TcpPeer"
    header: zmq.Frame
    frames: list[zmq.Frame]
    block: Block | None = None
    """Where its only frame is copied to, if that is done aside."""


def _decode(header: memoryview) -> Any:
    if len(header) > protocol.MAX_HEADER_BYTES:
        raise ProtocolError(f"a message is longer than {protocol.MAX_HEADER_BYTES} bytes")
    try:
        return msgpack.unpackb(header, use_list=False, **protocol.UNTRUSTED)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message is not valid: {error!r}") from None


class TcpPeer(Peer):
    """The supervisor keeps an arena on the client's behalf, so that workers need not know the difference."""

    is_local = False

    def __init__(self, router: "Router", route: bytes, site: Site, desk: Desk) -> None:
        super().__init__(site, next(desk.numbers), desk.limits.job_bytes)
        self._router, self._route = router, route
        self._arena = Arena(self.first_segment, self.add_segment, self.drop_segment)
        self._lender = Lender(self._arena)
        self._results: list[tuple[bytes, Any]] = []
        self._desk = desk
        self._reserved = 0
        router.peers[route] = self

    def reserve(self, arrival: Arrival) -> tuple[memoryview, Any] | None:
        """Room for the payload of a job not yet admitted, and the payload; None if a refusal is likely."""
        has_room = self.is_greeted and self.nbytes + self._reserved < self._desk.limits.client_bytes
        match arrival.frames:
            case [frame] if has_room and 0 < len(frame) <= self._desk.limits.job_bytes:
                with contextlib.suppress(PoolError):
                    arrival.block = self._lender.allocate(len(frame))
                    self._reserved += len(frame)
                    return self._arena.view(arrival.block), frame.buffer
        return None

    def hear(self, arrival: Arrival) -> None:
        self._arrival, reserved = arrival, arrival.block[2] if arrival.block else 0
        try:
            if not self.is_gone:
                self._desk.hear(self, [_decode(arrival.header.buffer)])
        except ProtocolError as error:
            self._desk.expel(self, error)
        self._free(arrival.block)  # Unless `place` has taken it.
        self._reserved -= reserved
        del self._arrival
        if self.is_gone:
            self.release()

    def measure(self, data: Any, result: Any) -> tuple[int, int]:
        match data, self._arrival.frames, result or 0:
            case (bytes(), [], int(room)) if room >= 0:
                return len(data), room
            case (None, [frame], int(room)) if room >= 0:
                return len(frame), room
        raise ProtocolError("a job over TCP needs its payload in the message or in one frame")

    def place(self, data: Any, result: Any) -> tuple[bytes | Block, Block | None]:
        arrival = self._arrival
        if data is None and arrival.block:
            data, arrival.block = arrival.block, None
        elif data is None:
            data = self._lender.allocate(len(arrival.frames[0]))
            payload.write_bytes([(self._arena.view(data), arrival.frames[0].buffer)])
        try:
            return data, self._lender.allocate(result) if result else None
        except PoolError:
            self._free(data)
            raise

    def finish(self, job: Job) -> None:
        super().finish(job)
        self._free(*job.request[1:])

    def _free(self, *blocks: bytes | Block | None) -> None:
        for block in blocks:
            if type(block) is tuple:
                self._arena.free(block)

    def release(self) -> None:
        if self._reserved:  # `hear` comes back to it.
            return
        # The arena and this peer refer to each other, so its memory would wait for the garbage collector.
        self._results.clear()
        if self._sizes:
            self._lender.take_back()
            self._arena.trim(0)
        super().release()  # Drops those that results are still being sent from.

    def send_result(self, job: Job, layout: bytes, data: Any) -> None:
        if data is not None:
            super().send_result(job, layout, data)
        elif not self.is_gone:
            nbytes = parse_layout(layout).nbytes
            result = memoryview(self._lender.keep_result(job.request[2], nbytes))[:nbytes]
            job.request = *job.request[:2], None  # The block is ZeroMQ's until it has been sent.
            self._results.append((msgpack.packb((protocol.DONE, job.id, layout, None)), result))

    def ping(self) -> None:
        self._lender.take_back()
        self._arena.trim()
        super().ping()

    def flush(self) -> None:
        messages = [(b"".join(self.outbox),), *self._results] if self.outbox else list(self._results)
        self.outbox.clear()
        self._results.clear()
        try:
            for frames in messages:
                self._router.socket.send_multipart((self._route, *frames), zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            raise ConnectionError(error) from None

    def hang_up(self) -> None:
        del self._router.peers[self._route]
