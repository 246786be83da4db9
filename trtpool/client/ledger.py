"""What one connection has in flight: the calls, their memory, and the pool's limits on both."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trtpool.client.request import Plan, Request, decode
from trtpool.errors import InputError
from trtpool.lending import Lender
from trtpool.protocol import INLINE_BYTES, Block
from trtpool.tensors import Tensors, parse_layout

NEVER = math.inf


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


class Ledger:
    """Not thread-safe."""

    def __init__(self, count_watched: Callable[[int], None]) -> None:
        self.calls: dict[int, Call] = {}
        self.lender: Lender | None = None
        """None over TCP."""
        self.max_jobs = self.max_bytes = self.max_job_bytes = 0
        self._count_watched = count_watched
        self._ids = itertools.count()
        self._nbytes = 0

    def has_room(self) -> bool:
        return len(self.calls) < self.max_jobs and self._nbytes < self.max_bytes

    def is_settled(self) -> bool:
        """Whether no caller is waiting for anything."""
        return all(call.is_abandoned for call in list(self.calls.values()))

    def check_size(self, what: str, nbytes: int) -> None:
        if nbytes > self.max_job_bytes:
            raise InputError(
                f"the {what} has {nbytes} bytes, more than limits.job_bytes ({self.max_job_bytes})"
            )

    def enter(self, call: Call) -> None:
        call.id = next(self._ids)
        wants_watching, call.is_watched = call.is_watched, False
        self.calls[call.id] = call
        self._nbytes += call.nbytes
        if wants_watching:
            self.watch(call)

    def enter_job(self, call: Call, request: Request) -> tuple[Block | None, Block | int | None]:
        """Returns where the payload is to lie, and the room for the result: a block, or over TCP a size."""
        plan, lender = request.plan, self.lender
        room = plan.result_bytes if INLINE_BYTES < plan.result_bytes <= self.max_job_bytes else 0
        call.plan, call.nbytes = plan, request.nbytes + room
        self.enter(call)
        if lender is None:
            return None, room
        call.target = lender.allocate(room) if room else None
        if request.nbytes <= INLINE_BYTES:
            return None, call.target
        if (array := request.only_array) is not None and (block := lender.locate(array)):
            call.buffer = array
            return block, call.target
        call.source = lender.allocate(request.nbytes)
        return call.source, call.target

    def watch(self, call: Call) -> None:
        if not call.is_watched and call.id in self.calls:
            self._count_watched(1)  # First: if Ctrl-C comes between, a count that is too high does no harm.
            call.is_watched = True

    def result(self, call: Call, wire: bytes, data: Any) -> Tensors:
        assert call.plan
        layout = parse_layout(wire)
        call.plan.result_bytes = max(call.plan.result_bytes, layout.nbytes)
        if data is None and self.lender and call.target:
            block, call.target = call.target, None
            return layout.views(self.lender.keep_result(block, layout.nbytes))
        return decode(wire, data)

    def retire(self, call_id: int) -> Call | None:
        if call := self.calls.pop(call_id, None):
            self._nbytes -= call.nbytes
            call.buffer = None
            for block in (call.source, call.target):
                if block and self.lender:
                    self.lender.arena.free(block)
            if call.is_watched:
                self._count_watched(-1)
        return call

    def abandon(self) -> list[Call]:
        """The connection is over. Its memory is never reused, since a worker may still write there."""
        calls, self.calls, self.lender = list(self.calls.values()), {}, None
        return calls
