"""Which rows run where, and what happens when that goes wrong. Plain data: no sockets, no clock."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from trtpool.errors import DeadlineError, PoolError, WorkerCrashError
from trtpool.supervisor.backlog import Backlog
from trtpool.supervisor.jobs import Batch, Job, Part, Station
from trtpool.supervisor.pace import Pace

MAX_STRIKES = 3
BUSY_BATCHES = 2
"""With this many batches a device has work enough, and another is only worth starting if it is as full."""


class Scheduler:
    """Every job that is submitted appears in `finished` exactly once, when no worker holds any of it."""

    def __init__(self, batch_sizes: Mapping[str, Sequence[int]]) -> None:
        self.finished: list[Job] = []
        self.stations: list[Station] = []
        self._batch_sizes = batch_sizes
        self._backlogs = {model: Backlog() for model in batch_sizes}
        self._paces = {model: Pace() for model in batch_sizes}
        self._suspects: deque[Part] = deque()
        self._quarantine: Station | None = None

    @property
    def is_idle(self) -> bool:
        queued = self._suspects or any(backlog.rows for backlog in self._backlogs.values())
        return not queued and not any(station.batches for station in self.stations)

    def waiting(self) -> set[Job]:
        return {part.job for part in itertools.chain(self._suspects, *self._backlogs.values())}

    def submit(self, job: Job) -> None:
        job.scheduler = self
        self._backlogs[job.form.model].add(Part(job, 0, job.form.rows))

    def fail(self, job: Job, error: PoolError) -> None:
        """End an unfinished job: at once if it is only waiting, or else when its running parts return."""
        if job.error is None and job.rows_done < job.form.rows:
            job.error = error
            self._withdraw(job)
            if not job.out:
                self.finished.append(job)

    def evacuate(self) -> list[Job]:
        """Give up the waiting jobs of a scheduler without stations, reset for another one."""
        jobs = sorted(self.waiting(), key=lambda job: job.arrived)
        for job in jobs:
            self._withdraw(job)
            job.rows_done, job.results = 0, []
        return jobs

    def _withdraw(self, job: Job) -> None:
        self._backlogs[job.form.model].remove(job)
        if self._suspects:
            self._suspects = deque(part for part in self._suspects if part.job is not job)

    def dispatch(self, now: float) -> Iterator[tuple[Station, Batch]]:
        """Batch whatever waits, for as long as some station has a credit. There is no timer."""
        yield from self._dispatch_suspect(now)
        stations = [station for station in self.stations if station.open and station is not self._quarantine]
        while stations and (models := [model for model, backlog in self._backlogs.items() if backlog.rows]):
            station = min(stations, key=lambda station: len(station.batches))
            # Equal numbers of lanes get equal shares of a GPU's time, whatever each batch costs.
            models.sort(key=lambda model: len(station.running(model)))
            for model in models:
                if rows := self._batch_rows(station, model, stations):
                    if parts := self._take(model, rows, now):
                        yield station, self._start(station, parts, now)
                    break
            else:
                stations.remove(station)

    def _batch_rows(self, station: Station, model: str, stations: list[Station]) -> int:
        """How many rows of this model the station should start now; 0 for none."""
        waiting, sizes, running = self._backlogs[model].rows, self._batch_sizes[model], station.running(model)
        if not running:
            return -(-waiting // max(1, sum(not other.batches for other in stations)))
        if len(running) >= station.lanes[model] or len(station.batches) >= station.credits:
            return 0
        usual = min(sizes[-1], sum([batch.rows for batch in running]) / len(running))
        if len(running) >= BUSY_BATCHES and waiting < usual:
            return 0
        # A busy device should not compute padding: the odd rows can join the next batch.
        return sizes[max(0, bisect.bisect(sizes, waiting) - 1)]

    def _take(self, model: str, rows: int, now: float) -> list[Part]:
        parts, late = self._backlogs[model].take(rows, partial(self._paces[model].rows_in_time, now))
        for job in late:
            self.fail(
                job, DeadlineError(f"the job waited {now - job.arrived:.3g} s, too long to finish in time")
            )
        return parts

    def _dispatch_suspect(self, now: float) -> Iterator[tuple[Station, Batch]]:
        """Parts that a worker died with rerun one by one on an emptied worker, so that blame is certain."""
        if self._suspects and not (self._quarantine and self._quarantine.open):
            stations = [station for station in self.stations if station.open]
            self._quarantine = min(stations, key=lambda station: len(station.batches), default=None)
        if self._quarantine and not self._quarantine.batches:
            if self._suspects:
                yield self._quarantine, self._start(self._quarantine, [self._suspects.popleft()], now)
            else:
                self._quarantine = None

    def _start(self, station: Station, parts: list[Part], now: float) -> Batch:
        rows = 0
        for part in parts:
            job = part.job
            job.out += 1
            job.started = job.started or now
            rows += part.rows
        station.batches.append(Batch(parts[0].job.form.model, parts, rows, now))
        return station.batches[-1]

    def complete(self, station: Station, batch: Batch, outcomes: Sequence[Any], now: float) -> None:
        """`outcomes` has, for each part, its result or a PoolError."""
        station.batches.remove(batch)
        self._paces[batch.model].learn(batch.rows, now - batch.started)
        for part, outcome in zip(batch.parts, outcomes, strict=True):
            job = part.job
            if isinstance(outcome, PoolError):
                self.fail(job, outcome)
            else:
                job.results.append((part.first, part.rows, outcome))
                job.rows_done += part.rows
            job.out -= 1
            if not job.out and (job.error or job.rows_done == job.form.rows):
                self.finished.append(job)

    def lose(self, station: Station, cause: str, blame: float = 1.0) -> list[Part]:
        """The worker is dead and reaped. Returns the parts that will run again."""
        self.stations.remove(station)
        if self._quarantine is station:
            self._quarantine = None
        parts = [part for batch in station.batches for part in batch.parts]
        if len(parts) == 1:
            parts[0].strikes += blame
            if parts[0].strikes >= MAX_STRIKES:
                self.fail(
                    parts[0].job,
                    WorkerCrashError(
                        f"the job kept ending the workers that ran it alone; the last one: {cause}"
                    ),
                )
        for part in parts:
            part.job.out -= 1
            if part.job.error and not part.job.out:
                self.finished.append(part.job)
        retried = [part for part in parts if part.job.error is None]
        self._suspects.extend(retried)
        return retried
