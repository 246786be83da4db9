"""The parts that wait for one model: by priority, then by client in turn, then by shape."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from trtpool.spec import BatchKey
from trtpool.supervisor.jobs import Job, Part

RESERVED_TURN = 8
"""One batch in this many goes to the priority served longest ago, so that none can starve."""


def _next_in_turn[K](ring: dict[K, Any]) -> K:
    key = next(iter(ring))
    ring[key] = ring.pop(key)
    return key


class _Level:
    """One priority. Each line of parts is found both ways; a dict's order is whose turn it is."""

    def __init__(self) -> None:
        self.by_client: dict[Any, dict[BatchKey, deque[Part]]] = {}
        self.by_key: dict[BatchKey, dict[Any, deque[Part]]] = {}

    def line(self, client: Any, key: BatchKey) -> deque[Part]:
        lines = self.by_key.setdefault(key, {})
        if client not in lines:
            lines[client] = self.by_client.setdefault(client, {})[key] = deque()
        return lines[client]

    def shorter(self, key: BatchKey) -> BatchKey | None:
        """The longest of the waiting shapes that could be padded to this one."""
        others = self.by_key if key[1] else ()
        return max((other for other in others if other[0] == key[0] and other < key), default=None)

    def forget(self, client: Any, key: BatchKey) -> None:
        del self.by_key[key][client], self.by_client[client][key]
        if not self.by_key[key]:
            del self.by_key[key]
        if not self.by_client[client]:
            del self.by_client[client]


class Backlog:
    def __init__(self) -> None:
        self.rows = 0
        self._levels: dict[int, _Level] = {}
        self._turns = 0

    def __iter__(self) -> Iterator[Part]:
        for level in self._levels.values():
            for lines in level.by_key.values():
                for line in lines.values():
                    yield from line

    def add(self, part: Part) -> None:
        job = part.job
        level = self._levels.get(job.priority) or self._levels.setdefault(job.priority, _Level())
        level.line(job.client, job.form.key).append(part)
        self.rows += part.rows

    def remove(self, job: Job) -> None:
        """Take out whatever of the job still waits."""
        level = self._levels.get(job.priority)
        line = level.by_key.get(job.form.key, {}).get(job.client) if level else None
        if level and line and (part := next((part for part in line if part.job is job), None)):
            line.remove(part)
            self.rows -= part.rows
            if not line:
                level.forget(job.client, job.form.key)
            if not level.by_key:
                del self._levels[job.priority]

    def take(self, rows: int, rows_in_time: Callable[[Job], float]) -> tuple[list[Part], list[Job]]:
        """Up to `rows` rows that can share a batch, and the late jobs that stood in front of them."""
        self._turns += 1
        priority = max(self._levels) if self._turns % RESERVED_TURN else next(iter(self._levels))
        level = self._levels.pop(priority)
        client = _next_in_turn(level.by_client)
        key = _next_in_turn(level.by_client[client])
        lines = level.by_key[key]
        room = min(rows, lines[client][0].job.form.limit)

        parts: list[Part] = []
        late: list[Job] = []
        while True:
            line = lines[client]
            part = line[0]
            affordable = math.inf if part.job.deadline is None else rows_in_time(part.job)
            if not parts and 0 < affordable < room:
                room = int(affordable)
            if not affordable:
                late.append(line.popleft().job)
            elif part.rows > room and part.job.form.split:
                part, line[0] = (
                    Part(part.job, part.first, room),
                    Part(part.job, part.first + room, part.rows - room),
                )
                parts.append(part)
                room = 0
            elif part.rows <= room or not parts:
                parts.append(line.popleft())
                room -= part.rows
            else:
                break
            self.rows -= part.rows
            if line:
                lines[client] = lines.pop(client)
            else:
                level.forget(client, key)
            if parts and room <= 0:
                break
            if not lines:
                if not (shorter := level.shorter(key)):
                    break
                key, lines = shorter, level.by_key[shorter]
            client = next(iter(lines))

        if level.by_key:
            self._levels[priority] = level
        return parts, late
