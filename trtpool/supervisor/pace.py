"""How long a model's batches take, and so what can still meet a deadline."""

from trtpool.supervisor.jobs import Job

REPLY_SECONDS = 0.01
MARGIN = 2.5
MEMORY = 8
"""Roughly how many recent batches the averages cover."""


class Pace:
    def __init__(self) -> None:
        self._rows = self._seconds = 0.0

    def learn(self, rows: int, seconds: float) -> None:
        weight = 1 / MEMORY if self._rows else 1
        self._rows += (rows - self._rows) * weight
        self._seconds += (seconds - self._seconds) * weight

    def rows_in_time(self, now: float, job: Job) -> float:
        """The largest batch that the job can afford to be in; 0 if it is too late to start it.

        Under overload every job reaches the front just before its deadline. Running those would keep the
        GPU busy with answers that nobody waits for any more. A job that has hardly waited always gets
        its try, since the estimate comes from other jobs.
        """
        assert job.deadline is not None
        waited, left = now - job.arrived, job.deadline - now
        if left < min(MARGIN * self._seconds + min(REPLY_SECONDS, waited / 4), 4 * waited):
            return 0
        # Less than MARGIN, so that batches can still grow.
        return max(1, self._rows * left / (2 * self._seconds)) if self._seconds else float("inf")
