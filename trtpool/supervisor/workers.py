"""One worker, as the supervisor sees it: a seat, a PUSH socket per slot, and the batch in each."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgpack
import zmq

from trtpool import protocol
from trtpool.backends.driver import Gpu
from trtpool.errors import ConfigError
from trtpool.spec import ModelSpec
from trtpool.supervisor.children import Seat
from trtpool.supervisor.jobs import Batch, Station
from trtpool.worker.main import work
from trtpool.worker.orders import Orders

if TYPE_CHECKING:
    from trtpool.supervisor.crew import Crew

_numbers = itertools.count()


class WorkerSeat(Seat):
    def __init__(self, crew: "Crew", index: int, gpu: Gpu | None) -> None:
        where = f"GPU {gpu.number}" if gpu else "the CPU"
        super().__init__(
            crew.site.loop, f"worker {index} on {where}", crew.config.log, crew.config.timeouts.start
        )
        self.index, self.gpu = index, gpu
        self.station: Station | None = None
        self._crew = crew
        self._sockets: list[zmq.Socket[bytes]] = []
        self._free_slots: list[int] = []
        self._held: dict[int, Batch] = {}
        self._pack = msgpack.Packer().pack

    def _start(self) -> None:
        if changed := self._crew.changed_file():
            # A replacement would serve another model than its neighbours do.
            self.postpone(ConfigError(f"{changed} has changed since it was loaded"))
        else:
            super()._start()

    def body(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        # Numbers are never reused, so that what a dead worker had sent cannot pass for its successor's.
        crew = self._crew
        self._orders = Orders(
            next(_numbers), crew.config, self.gpu, crew.threads, crew.verdicts, crew.site.folder
        )
        return work, (self._orders,)

    def on_start(self) -> None:
        self._crew.site.workers[self._orders.number] = self
        for number, file in self._crew.site.segments.items():
            self.tell((protocol.SEGMENT, number), file)

    def on_ready(self, *report: Any) -> None:
        specs, lanes, stamps = report
        self._crew.stamps = dict(stamps) | self._crew.stamps
        if self._crew.is_started and (changed := self._crew.changed_file()):
            self.kill(f"{changed} changed while it was being loaded")
            return
        for slot in range(self._orders.slots):
            self._sockets.append(self._crew.site.context.socket(zmq.PUSH))
            self._sockets[slot].connect(f"ipc://{self._orders.slot_path(slot)}")
        self._free_slots = list(range(self._orders.slots))
        self.station = Station(self._orders.credits, lanes)
        self._crew.admit(self, [ModelSpec.from_wire(spec) for spec in specs])

    def ask_to_stop(self) -> None:
        if self.state == "ready":
            self.tell((protocol.STOP,))
        else:
            super().ask_to_stop()

    def on_leaving(self) -> None:
        if self.station:
            self.station.open = False

    def on_exit(self) -> None:
        del self._crew.site.workers[self._orders.number]
        for slot in range(self._orders.slots):
            self._orders.slot_path(slot).unlink(missing_ok=True)
        while self._sockets:
            self._sockets.pop().close()
        self._held.clear()
        if self.station:
            self._crew.dismiss(self, self.station)
            self.station = None

    def send(self, batch: Batch) -> None:
        slot = self._free_slots.pop()  # The one used last, whose thread may still be awake.
        self._held[slot] = batch
        parts = [(*part.job.request, part.first, part.rows) for part in batch.parts]
        self._sockets[slot].send(self._pack((batch.model, parts)))

    def receive(self, slot: int, timing: tuple[float, ...], outcomes: tuple[Any, ...], now: float) -> None:
        assert self.station
        self._free_slots.append(slot)
        self._crew.complete(self.station, self._held.pop(slot), timing, outcomes, now)

    def tend(self, now: float) -> None:
        limit = self._crew.config.timeouts.hang
        if self.state == "ready" and any(now - batch.started > limit for batch in self._held.values()):
            self.kill(f"hung: a batch took longer than timeouts.hang ({limit:g} s)")
        super().tend(now)

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.index,
            "device": self.gpu.number if self.gpu else "cpu",
            "gpu_uuid": self.gpu.uuid if self.gpu else None,
            "pid": self.pid,
            "state": self.state,
            "lanes": max(self.station.lanes.values()) if self.station else 0,
            "busy": len(self._held),
            "restarts": self.restarts,
            "last_error": str(self.error) if self.error else None,
        }
