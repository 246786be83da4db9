"""One connected client: what it has in the pool, and the checks on what it sends."""

import io
from typing import Any

import msgpack

from trtpool import errors, linux, protocol
from trtpool.arena import SMALLEST_SEGMENT, USUAL_SEGMENT
from trtpool.errors import JobError, PoolError, ProtocolError
from trtpool.protocol import Block, Message
from trtpool.supervisor.jobs import Job
from trtpool.supervisor.site import Site
from trtpool.tensors import ALIGNMENT

SEGMENT_NUMBERS = 1 << 32
"""Each client numbers its segments within a range of its own, so that it cannot name another's."""


class Peer:
    """Subclasses are the transports."""

    is_local = True

    def __init__(self, site: Site, number: int, job_bytes: int) -> None:
        self.first_segment = number * SEGMENT_NUMBERS
        self.jobs: dict[int, Job] = {}
        self.nbytes = 0
        self.is_greeted = False
        self.is_gone = False
        self.is_behind = False
        """Replies wait here for it to read earlier ones."""
        self.outbox: list[bytes] = []
        self._site = site
        self._sizes: dict[int, int] = {}
        self._next_segment = self.first_segment
        self._largest_segment = max(job_bytes, USUAL_SEGMENT) + SMALLEST_SEGMENT

    def flush(self) -> None:
        """Send the outbox. Raises OSError if the client is gone."""
        raise NotImplementedError

    def ping(self) -> None:
        self.send((protocol.PING,))

    def hang_up(self) -> None: ...

    def take_file(self) -> io.FileIO:
        raise ProtocolError("shared memory needs an ipc:// address")

    def measure(self, data: Any, result: Any) -> tuple[int, int]:
        """The sizes of a job's payload and of the room for its result."""
        nbytes = len(data) if type(data) is bytes else self._check(data)
        return nbytes, 0 if result is None else self._check(result)

    def place(self, data: Any, result: Any) -> tuple[bytes | Block, Block | None]:
        """The same two, as a worker can reach them."""
        return data, result

    def _check(self, block: Any) -> int:
        match block:
            case (int(number), int(start), int(nbytes)) if start % ALIGNMENT == 0:
                if 0 <= start <= start + nbytes <= self._sizes.get(number, -1):
                    return nbytes
        raise ProtocolError("a block lies outside this client's shared memory")

    def add_segment(self, number: int, file: io.FileIO) -> None:
        size = linux.sealed_size(file)
        if not self._next_segment <= number < self.first_segment + SEGMENT_NUMBERS:
            raise ProtocolError("a segment's number is not the client's to use")
        if size > self._largest_segment or len(self._sizes) >= protocol.MAX_SEGMENTS:
            raise ProtocolError(
                f"a client may share {protocol.MAX_SEGMENTS} segments of {self._largest_segment} bytes"
            )
        self._site.share(number, file)
        self._sizes[number], self._next_segment = size, number + 1

    def drop_segment(self, number: int) -> None:
        blocks = (block for job in self.jobs.values() for block in job.request[1:] if type(block) is tuple)
        if number not in self._sizes or any(block[0] == number for block in blocks):
            raise ProtocolError("a client dropped a segment that is in use, or not its own")
        del self._sizes[number]
        self._site.drop(number)

    def release(self) -> None:
        """Let go of a departed client's memory, once no worker can be using it."""
        if self.is_gone and not self.jobs:
            while self._sizes:
                self._site.drop(self._sizes.popitem()[0])

    def send(self, message: Message) -> None:
        self.outbox.append(_pack(message))

    def refuse(self, job_id: int | None, error: PoolError) -> None:
        self.send((protocol.FAILED, job_id, *errors.to_wire(error)))

    def finish(self, job: Job) -> None:
        del self.jobs[job.id]
        self.nbytes -= job.nbytes
        if len(job.results) > 1 and len({outcome[0] for _, _, outcome in job.results}) > 1:
            job.error = job.error or JobError("the parts of the job gave results of different shapes")
        if job.error:
            self.refuse(job.id, job.error)
            return
        layout, data = job.results[0][2]
        if data is not None and len(job.results) > 1:
            data = [(rows, outcome[1]) for _, rows, outcome in sorted(job.results)]
        self.send_result(job, layout, data)

    def send_result(self, job: Job, layout: bytes, data: Any) -> None:
        small = data is None or (type(data) is bytes and len(data) <= protocol.INLINE_BYTES)
        self.outbox.append((_pack if small else msgpack.packb)((protocol.DONE, job.id, layout, data)))


_pack = msgpack.Packer().pack  # Reuse saves a microsecond, but it keeps its largest buffer for good.
