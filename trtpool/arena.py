"""Shared memory that one owner hands out in blocks, and that workers read and write in place."""

import bisect
import io
import mmap
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trtpool import linux
from trtpool.errors import OverloadedError
from trtpool.protocol import MAX_SEGMENTS, Block
from trtpool.tensors import aligned

# Page-locking takes 0.4 ms per MiB and holds up the GPU's driver, so segments start small.
SMALLEST_SEGMENT = 2 << 20
USUAL_SEGMENT = 64 << 20
IDLE_SECONDS = 30.0


@dataclass
class _Segment:
    memory: mmap.mmap
    holes: list[tuple[int, int]]
    """The free (start, end) ranges, in order, none touching another."""
    used_at: float = field(default_factory=time.monotonic)

    @property
    def is_empty(self) -> bool:
        return self.holes == [(0, len(self.memory))]


def _whole_pages(nbytes: int) -> int:
    """No two blocks share a page, so that a forked child can be given its own copy of one."""
    return aligned(nbytes or 1, mmap.PAGESIZE)


class Arena:
    """First fit, so that a steady load keeps reusing the same warm pages. Not thread-safe."""

    def __init__(
        self, first_number: int, share: Callable[[int, io.FileIO], None], drop: Callable[[int], None]
    ) -> None:
        self._next_number = first_number
        self._share, self._drop = share, drop
        self._segments: dict[int, _Segment] = {}

    def allocate(self, nbytes: int) -> Block:
        size = _whole_pages(nbytes)
        for number, segment in self._segments.items():
            for index, (start, end) in enumerate(segment.holes):
                if end - start >= size:
                    segment.holes[index : index + 1] = [(start + size, end)] if end - start > size else []
                    return number, start, nbytes
        self._grow(size)
        return self.allocate(nbytes)

    def free(self, block: Block) -> None:
        number, start, nbytes = block
        segment = self._segments[number]
        holes, end = segment.holes, start + _whole_pages(nbytes)
        first = last = bisect.bisect(holes, (start, 0))
        if last < len(holes) and holes[last][0] == end:
            end, last = holes[last][1], last + 1
        if first and holes[first - 1][1] == start:
            start, first = holes[first - 1][0], first - 1
        holes[first:last] = [(start, end)]
        segment.used_at = time.monotonic()

    def view(self, block: Block) -> memoryview:
        number, start, nbytes = block
        return memoryview(self._segments[number].memory)[start : start + nbytes]

    def trim(self, idle_seconds: float = IDLE_SECONDS, smaller_than: float = float("inf")) -> None:
        """Give empty segments back to the system."""
        limit = time.monotonic() - idle_seconds
        for number, segment in list(self._segments.items()):
            if segment.used_at <= limit and segment.is_empty and len(segment.memory) < smaller_than:
                del self._segments[number]
                self._drop(number)

    def _grow(self, size: int) -> None:
        total = sum(len(segment.memory) for segment in self._segments.values())
        if size > USUAL_SEGMENT:  # Or jobs that keep growing would leave a trail of unusable segments.
            self.trim(0, smaller_than=size)
        if len(self._segments) >= MAX_SEGMENTS:
            raise OverloadedError(
                f"this client holds {MAX_SEGMENTS} segments of memory; release some buffers"
            )
        nbytes = aligned(max(size, min(total, USUAL_SEGMENT)), SMALLEST_SEGMENT)
        try:
            file = linux.create_memory(nbytes)
            memory = mmap.mmap(file.fileno(), nbytes)
        except OSError as error:
            raise OverloadedError(f"cannot get {nbytes} bytes of shared memory: {error.strerror}") from None
        number, self._next_number = self._next_number, self._next_number + 1
        self._share(number, file)
        self._segments[number] = _Segment(memory, [(0, nbytes)])
