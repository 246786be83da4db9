"""The workers of one version of the config, with their scheduler. A reload makes a second crew."""

from typing import Any

from trtpool import errors, linux, stamps
from trtpool.backends.driver import visible_gpus
from trtpool.config import PoolConfig
from trtpool.errors import PoolError, UnavailableError
from trtpool.logs import log
from trtpool.spec import ModelSpec
from trtpool.supervisor.admission import Forms
from trtpool.supervisor.children import RETIRE_AFTER_FAILURES
from trtpool.supervisor.devices import choose_devices
from trtpool.supervisor.jobs import Batch, Station
from trtpool.supervisor.scheduler import Scheduler
from trtpool.supervisor.site import Site
from trtpool.supervisor.workers import WorkerSeat
from trtpool.worker.model import Verdict

STOP_GRACE_SECONDS = 10.0
FREEZE_BLAME = 0.25
"""A job rarely stops its own worker, so a freeze counts for less than a death."""


class Crew:
    def __init__(self, site: Site, config: PoolConfig) -> None:
        self.site, self.config = site, config
        devices = choose_devices(config.devices, [] if config.devices == "cpu" else visible_gpus())
        places = [gpu for gpu in devices for _ in range(config.workers_per_device)]
        self.threads = max(1, linux.usable_cores() // len(places))
        self.seats = [WorkerSeat(self, index, gpu) for index, gpu in enumerate(places)]
        self.specs: dict[str, ModelSpec] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.forms = Forms(self.specs)
        self.scheduler = Scheduler({})
        self.is_started = False
        """Every worker has been ready at once. Until then the crew takes no jobs."""
        self._stations: dict[Station, WorkerSeat] = {}
        self.stamps: stamps.Stamps = {}
        """The files that its workers loaded, as the first of them found each."""

    @property
    def start_error(self) -> PoolError | None:
        """At first, one failure is final: whatever it is will not go away by trying again."""
        for seat in () if self.is_started else self.seats:
            if type(seat.error) is PoolError:  # Such as "was ended by SIGKILL".
                return PoolError(f"{seat.name}: {seat.error}")
            if seat.error:
                return seat.error
        return None

    @property
    def has_worker(self) -> bool:
        return self.is_started and any(seat.state == "ready" for seat in self.seats)

    def hopeless(self) -> UnavailableError | None:
        if all(seat.failures >= RETIRE_AFTER_FAILURES for seat in self.seats):
            return UnavailableError(f"no worker can start: {self.seats[0].error}")
        return None

    def changed_file(self) -> str | None:
        return stamps.first_changed(self.stamps)

    def admit(self, seat: WorkerSeat, specs: list[ModelSpec]) -> None:
        assert seat.station
        self._stations[seat.station] = seat
        if self.is_started:
            log.info("%s is back", seat.name)
            self.scheduler.stations.append(seat.station)
            return
        for spec in specs:
            if spec.name not in self.specs or not spec.merge:  # If workers disagree, doubt wins.
                self.specs[spec.name] = spec
        if len(self._stations) == len(self.seats):
            self.verdicts = {name: Verdict(spec.merge, spec.verdict) for name, spec in self.specs.items()}
            self.scheduler = Scheduler({name: spec.batch_sizes for name, spec in self.specs.items()})
            self.scheduler.stations += self._stations
            self.is_started = True

    def dismiss(self, seat: WorkerSeat, station: Station) -> None:
        del self._stations[station]
        if self.is_started:
            self.site.stats.restarts += seat.is_wanted
            for part in self.scheduler.lose(station, str(seat.error), FREEZE_BLAME if seat.was_frozen else 1):
                self.site.stats.models[part.job.form.model].retries += 1

    def dispatch(self, now: float) -> None:
        for station, batch in self.scheduler.dispatch(now):
            self._stations[station].send(batch)

    def complete(
        self, station: Station, batch: Batch, timing: tuple[float, ...], outcomes: tuple[Any, ...], now: float
    ) -> None:
        results = [outcome if outcome[0] else errors.from_wire(*outcome[1]) for outcome in outcomes]
        self.scheduler.complete(station, batch, results, now)
        self.site.stats.models[batch.model].count_batch(batch, timing)

    def stop(self) -> None:
        for seat in self.seats:
            seat.stop(STOP_GRACE_SECONDS)

    def describe_models(self) -> dict[str, dict[str, Any]]:
        waiting = self.scheduler.waiting()
        running = {
            part.job for station in self._stations for batch in station.batches for part in batch.parts
        }
        return {
            name: {
                "ready": self.has_worker,
                **{key: getattr(spec, key) for key in ("backend", "merge", "split", "verdict", "max_batch")},
                "queued_jobs": sum(job.form.model == name for job in waiting),
                "queued_bytes": sum(job.nbytes for job in waiting if job.form.model == name),
                "running_jobs": sum(job.form.model == name for job in running),
                **self.site.stats.models[name].describe(),
            }
            for name, spec in self.specs.items()
        }
