"""The supervisor's life: listen, start the workers, serve, drain."""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from trtpool import __version__, address, linux, logs, protocol, spin
from trtpool.config import load_config
from trtpool.errors import ConfigError, UnavailableError
from trtpool.gateway import launch
from trtpool.logs import log
from trtpool.spec import ModelSpec
from trtpool.supervisor import unix
from trtpool.supervisor.crew import STOP_GRACE_SECONDS, Crew
from trtpool.supervisor.desk import Desk
from trtpool.supervisor.gateways import GatewaySeat
from trtpool.supervisor.loop import Loop
from trtpool.supervisor.rota import Done, Rota
from trtpool.supervisor.router import Router
from trtpool.supervisor.site import Site
from trtpool.supervisor.stats import BUCKET_BOUNDS

TEND_SECONDS = 0.25
HURRIED_TEND_SECONDS = 0.01


class Supervisor:
    def __init__(self, config_path: Path, private: bool = False) -> None:
        """A `private` pool leaves the default address alone when its config names none."""
        self._config_path, self._private = config_path, private
        self._config = load_config(config_path)
        self.loop = Loop()
        self._companion = spin.Companion() if linux.has_cores_to_spare() else None
        self.state: Literal["starting", "ready", "draining"] = "starting"
        self._began = time.monotonic()
        self._drain_until = float("inf")
        self._refusal: UnavailableError | None = None
        self._router: Router | None = None

    def run(self, on_ready: Callable[[dict[str, Any]], None]) -> None:
        """Returns after SIGTERM or SIGINT, once accepted jobs are done. Raises if it cannot start."""
        logs.configure(self._config.log)
        linux.allow_many_files()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or NumPy starts a thread per core in each child.
        self.loop.catch([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD])
        with contextlib.ExitStack() as cleanup:
            self._open(cleanup)
            cleanup.callback(self._stop_children)
            self._run_until(self._has_started)
            if self.state == "starting":
                self.state = "ready"
                self._announce()
                gc.freeze()
                on_ready(self.status())
                self._run_until(lambda: self.state == "draining")
            self._drain()

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        config = self._config
        self.site = Site(self.loop, cleanup)
        self.desk = Desk(self, config.limits)
        self.address = f"ipc://{self.site.folder}/pool"
        self._listening = []
        for text in (*(config.listen or ([] if self._private else [address.default()])), self.address):
            where = address.parse(text)
            if where.path:
                path = config.folder / where.path
                unix.listen(path, self.site, self.desk, cleanup)
                self._listening.append(f"ipc://{path}")
            elif where.is_local or config.curve:
                self._router = self._router or Router(self.site, self.desk, config.curve, cleanup)
                self._listening.append(self._router.listen(where))
            else:
                raise ConfigError(
                    f"TRTPOOL_ADDRESS={text} is reachable from other machines, which needs `curve:`"
                )
        self._listeners = cleanup.enter_context(contextlib.closing(launch.reserve(config)))
        self._gateways = [
            GatewaySeat(self.loop, number, config, self._listeners, self.address)
            for number in range(launch.process_count(config))
        ]
        self._rota = Rota(self.site, config, lambda: load_config(self._config_path), self._announce)

    def _run_until(self, finished: Callable[[], bool]) -> None:
        tend_at = ping_at = spin_until = 0.0
        while True:
            now = time.monotonic()
            if now >= tend_at or self.loop.signals:
                self._tend(now)
                self._move_jobs(now)
                if finished():
                    return
                tend_at = now + (TEND_SECONDS if self._is_steady() else HURRIED_TEND_SECONDS)
                if now >= ping_at:
                    self.desk.ping()
                    self.desk.flush()
                    ping_at = now + protocol.PING_SECONDS
            unread = self._router is not None and self._router.read()
            spinner = self._companion if now < spin_until else None
            if self._companion and not spinner:
                self._companion.release()
            if self.loop.poll(0 if unread or spinner else tend_at - now) or unread:
                now = time.monotonic()
                self._move_jobs(now)
                spin_until = now + spin.SECONDS
            if spinner:
                spinner.give_way()

    def _is_steady(self) -> bool:
        return self.state == "ready" and len(self._rota.crews) == 1

    def _move_jobs(self, now: float) -> None:
        for crew in self._rota.crews:
            crew.dispatch(now)  # The GPU first, then the replies.
            self.desk.deliver(crew.scheduler.finished, now)
        self.desk.flush()

    def _tend(self, now: float) -> None:
        while self.loop.signals:
            number = self.loop.signals.pop(0)
            if number == signal.SIGHUP:
                self.reload(lambda error: None)
            elif number != signal.SIGCHLD:
                self.shut_down()
        self.site.collect()  # What has finished is not hanging, even if this process was suspended.
        self._rota.tend(now)
        for gateway in self._gateways:
            gateway.tend(now)

    def _has_started(self) -> bool:
        if error := self._rota.current.start_error or next(
            (g.error for g in self._gateways if g.error), None
        ):
            raise error
        gateways_ready = all(gateway.state == "ready" for gateway in self._gateways)
        return self.state == "draining" or (self._rota.current.is_started and gateways_ready)

    def shut_down(self) -> None:
        """The second call stops waiting for jobs."""
        if self.state == "draining":
            self._drain_until = 0
        else:
            self.state, self._drain_until = (
                "draining",
                time.monotonic() + self._rota.current.config.timeouts.drain,
            )
            log.info("shutting down: finishing the jobs in flight")

    def _drain(self) -> None:
        def wait(done: Callable[[], bool]) -> None:
            self._run_until(lambda: done() or time.monotonic() >= self._drain_until)

        self._rota.abandon_reloads()
        for gateway in self._gateways:  # They go first, since their requests in flight may still submit.
            gateway.stop(self._drain_until - time.monotonic())
        wait(lambda: all(gateway.state == "stopped" for gateway in self._gateways))
        self._refusal = UnavailableError("the pool is shutting down")
        wait(lambda: all(crew.scheduler.is_idle for crew in self._rota.crews) and self.desk.is_flushed)
        self._rota.fail_waiting(UnavailableError("the pool shut down before the job ran; see timeouts.drain"))

    def _stop_children(self) -> None:
        self.state, self._refusal = "draining", UnavailableError("the pool is shutting down")
        seats = [*self._gateways, *(seat for crew in self._rota.crews for seat in crew.seats)]
        for seat in seats:
            seat.stop(STOP_GRACE_SECONDS if self._drain_until > time.monotonic() else 1)
        self._run_until(lambda: all(seat.state == "stopped" for seat in seats))

    def _announce(self) -> None:
        for spec in self.specs.values():
            policy = "batched" if spec.merge else "run one by one"
            log.info("model %r on %s: jobs are %s (%s)", spec.name, spec.backend, policy, spec.verdict)
        self.desk.announce()

    @property
    def specs(self) -> dict[str, ModelSpec]:
        return self._rota.current.specs if self._rota.current.is_started else {}

    def open_crew(self) -> Crew:
        """The crew for a new job. Raises UnavailableError if there is none."""
        crew = self._rota.current
        if self._refusal or not crew.scheduler.stations:
            if error := self._refusal or crew.hopeless():
                raise UnavailableError(str(error))
            if not crew.is_started:
                raise UnavailableError("the pool is still loading its models")
        return crew

    def reload(self, done: Done) -> None:
        if self.state == "draining":
            done(UnavailableError("the pool is shutting down"))
        else:
            self._rota.reload(done)

    def status(self) -> dict[str, Any]:
        crew = self._rota.current
        gateways_up = not self._gateways or any(gateway.state == "ready" for gateway in self._gateways)
        return {
            "ready": self.state == "ready" and crew.has_worker and gateways_up,
            "state": self.state,
            "pid": os.getpid(),
            "version": __version__,
            "uptime_s": time.monotonic() - self._began,
            "listen": self._listening[:-1] or self._listening,
            "endpoints": self._listeners.endpoints,
            "clients": len(self.desk.peers),
            "models": crew.describe_models() if crew.is_started else {},
            "bucket_bounds_s": BUCKET_BOUNDS,
            "workers": [seat.describe() for seat in crew.seats],
            "gateways": [{"pid": gateway.pid, "state": gateway.state} for gateway in self._gateways],
            "restarts": self.site.stats.restarts,
        }
