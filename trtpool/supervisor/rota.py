"""Which crew takes new jobs, which is warming up to take over, and which are finishing their last."""

from collections.abc import Callable

from trtpool.config import PoolConfig
from trtpool.errors import ConfigError, PoolError, UnavailableError
from trtpool.logs import log
from trtpool.supervisor.crew import Crew
from trtpool.supervisor.site import Site

Done = Callable[[PoolError | None], None]

FIXED_UNTIL_RESTART = ("listen", "http", "grpc", "gateway", "curve", "limits", "log")


class Rota:
    def __init__(
        self,
        site: Site,
        config: PoolConfig,
        read_config: Callable[[], PoolConfig],
        on_change: Callable[[], None],
    ) -> None:
        self.current = Crew(site, config)
        self.crews = [self.current]
        self._site, self._read_config, self._on_change = site, read_config, on_change
        self._next: Crew | None = None
        self._waiting: list[Done] = []
        self._asked: list[Done] = []
        """Reloads asked for since the one under way read the file."""
        self._failures_answered = 0
        self._is_closing = False

    def reload(self, done: Done) -> None:
        self._asked.append(done)

    def tend(self, now: float) -> None:
        if self._next is None and self.current.is_started and not self._is_closing:
            self._begin_reload()
        for crew in self.crews:
            for seat in crew.seats:
                seat.tend(now)
        if self._next and (self._next.is_started or self._next.start_error):
            self._end_reload(self._next)

        for crew in [crew for crew in self.crews if crew is not self.current and crew is not self._next]:
            if not crew.scheduler.stations:
                self._hand_over(crew)
            if crew.scheduler.is_idle:
                crew.stop()
            if all(seat.state == "stopped" for seat in crew.seats) and not crew.scheduler.finished:
                self.crews.remove(crew)
                crew.seats.clear()  # They refer back to it, and a full garbage collection is rare here.
        if error := self.current.hopeless():
            self.fail_waiting(error)

    def _begin_reload(self) -> None:
        # A worker cannot be replaced once its model file has changed, so that reloads the same config.
        failures = sum(seat.failures for seat in self.current.seats)
        stale = failures > self._failures_answered and self.current.changed_file()
        self._failures_answered = failures
        if not (self._asked or stale):
            return
        self._waiting, self._asked = self._asked, []
        try:
            config = self._read_config() if self._waiting else self.current.config
            if fixed := [
                key
                for key in FIXED_UNTIL_RESTART
                if getattr(config, key) != getattr(self.current.config, key)
            ]:
                raise ConfigError(f"a change to {', '.join(fixed)} needs a restart")
            self._next = Crew(self._site, config)
        except PoolError as error:
            self._report(error)
        else:
            log.info("reloading: starting new workers beside the old")
            self.crews.append(self._next)

    def _end_reload(self, crew: Crew) -> None:
        self._next = None
        if crew.is_started:
            self.current, self._failures_answered = crew, 0
            self._on_change()
        self._report(crew.start_error)

    def _report(self, error: PoolError | None) -> None:
        if error:
            error = type(error)(f"the reload failed, and the pool goes on as it was: {error}")
            log.error("%s", error)
        else:
            log.info("reloaded: serving %s", ", ".join(self.current.specs))
        while self._waiting:
            self._waiting.pop()(error)

    def _hand_over(self, crew: Crew) -> None:
        """An old crew that has lost its workers leaves its jobs to the current one."""
        for job in crew.scheduler.evacuate():
            layout, data, _ = job.request
            try:
                job.form = self.current.forms.get(
                    job.form.model, layout, len(data) if type(data) is bytes else data[2]
                )
                self.current.scheduler.submit(job)
            except PoolError as error:
                crew.scheduler.fail(job, error)

    def fail_waiting(self, error: PoolError) -> None:
        for crew in self.crews:
            for job in crew.scheduler.waiting():
                crew.scheduler.fail(job, error)

    def abandon_reloads(self) -> None:
        self._is_closing = True
        self._next, self._waiting, self._asked = None, self._waiting + self._asked, []
        if self._waiting:
            self._report(UnavailableError("the pool is shutting down"))
