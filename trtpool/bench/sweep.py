"""Load one model at each of several levels."""

import math
import time
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from trtpool.bench import stages
from trtpool.bench.inputs import Batch, rows_of
from trtpool.bench.load import Load, Meter
from trtpool.bench.pace import Pacer
from trtpool.client.blocking import PoolClient
from trtpool.linux import usable_cores

JOBS_PER_PROCESS = 8
RATE_PER_PROCESS = 2000


@dataclass(frozen=True)
class Sweep:
    connection: dict[str, Any]
    """PoolClient's arguments."""
    model: str
    batch: Batch
    timeout: float
    seconds: float
    warmup: float
    processes: int | None = None

    def at_concurrency(self, client: PoolClient, jobs: int) -> dict[str, Any]:
        count = min(jobs, self._process_count(jobs / JOBS_PER_PROCESS))
        shares = [len(range(index, jobs, count)) for index in range(count)]
        return {"concurrency": jobs} | self._measure(client, "closed_loop", shares)

    def at_rate(self, client: PoolClient, rate: float) -> dict[str, Any]:
        count = self._process_count(rate / RATE_PER_PROCESS)
        return {"rate": rate} | self._measure(client, "open_loop", [rate / count] * count)

    def _process_count(self, wanted: float) -> int:
        """Enough that the senders are not the limit, while half the cores stay with the pool."""
        return self.processes or max(1, min(math.ceil(wanted), usable_cores() // 2))

    def _measure(self, client: PoolClient, pace: str, shares: list[int] | list[float]) -> dict[str, Any]:
        with Load([partial(self._drive, pace, share) for share in shares], 2 * self.timeout + 30) as load:
            time.sleep(self.warmup)
            before, start = client.status(), time.monotonic()
            time.sleep(self.seconds)
            end, after = time.monotonic(), client.status()
            measured = asdict(load.finish(start, end))
        return {"processes": len(shares), **measured, "pool": stages.between(before, after, self.model)}

    def _drive(self, pace: str, share: float, meter: Meter) -> None:
        with PoolClient(**self.connection) as client:

            def submit(_: int) -> Any:
                return client.submit(self.batch, model=self.model, timeout=self.timeout)

            getattr(Pacer(meter, submit, rows_of(self.batch)), pace)(share)
