"""A worker's life: open the device, load the models, serve batches until told to stop."""

import contextlib
import gc
import heapq
import queue
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgpack
import zmq

from trtpool import linux, protocol, spin
from trtpool.backends.base import Device, Timing
from trtpool.channel import Channel
from trtpool.errors import PoolError
from trtpool.worker.huddle import SHORT_SECONDS, Huddle
from trtpool.worker.loading import load_models
from trtpool.worker.memory import Segments
from trtpool.worker.model import Model
from trtpool.worker.orders import Orders, sink_address
from trtpool.worker.runner import Outcome, WirePart

if TYPE_CHECKING:
    from trtpool.backends.cuda import CudaDevice


def work(channel: Channel, orders: Orders) -> None:
    sys.path.insert(0, str(orders.config.folder))  # For hooks.
    if orders.gpu is None:
        from trtpool.backends.onnxruntime import CpuDevice

        Worker(channel, orders, CpuDevice(), None).run()
        return
    from trtpool.backends import flavour

    flavour.check_supports(orders.gpu)
    from trtpool.backends.cuda import CudaDevice

    with CudaDevice(orders.gpu.number, spins=orders.threads >= 2 * orders.credits) as device:
        Worker(channel, orders, device, device).run()


class Worker:
    """Each slot is a thread with its own PULL socket, so a batch meets no queue on its way to a lane."""

    def __init__(self, channel: Channel, orders: Orders, device: Device, cuda: "CudaDevice | None") -> None:
        self._channel, self._orders, self._device, self._cuda = channel, orders, device, cuda
        self._endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._segments = Segments(cuda, orders.config.limits.pinned_bytes)
        self._models: dict[str, Model] = {}
        self._free_lanes: dict[str, list[int]] = {}
        self._busy: set[int] = set()
        self._companion = spin.Companion() if cuda and cuda.spins else None
        self._huddle = Huddle() if cuda and cuda.spins else None
        self._huddles = dict.fromkeys(orders.config.models, False)

    def run(self) -> None:
        threading.Thread(target=self._guard, args=(self._obey,), daemon=True).start()
        with self._device.active():
            self._models = load_models(self._orders, self._free_memory)
        self._free_lanes = {name: list(range(len(model.runners))) for name, model in self._models.items()}
        gc.freeze()  # A full collection over every imported module would show in the latency.
        with self._slots_serving():
            specs = [model.spec.to_wire() for model in self._models.values()]
            lanes = {name: len(model.runners) for name, model in self._models.items()}
            stamps = [stamp for model in self._models.values() for stamp in model.stamps.items()]
            self._tell((protocol.READY, specs, lanes, stamps))
            if error := self._endings.get():
                raise error
        with self._device.active():
            for model in self._models.values():
                model.save_kernels()

    def _free_memory(self) -> float:
        return self._cuda.free_memory() if self._cuda else 0

    @contextlib.contextmanager
    def _slots_serving(self) -> Iterator[None]:
        context, threads = zmq.Context(), []
        context.linger = 0
        for slot in range(self._orders.slots):
            batches, sink = context.socket(zmq.PULL), context.socket(zmq.PUSH)
            batches.bind(f"ipc://{self._orders.slot_path(slot)}")
            sink.connect(sink_address(self._orders.folder))
            threads.append(
                threading.Thread(target=self._guard, args=(self._serve, slot, batches, sink), daemon=True)
            )
            threads[-1].start()
        try:
            yield
        except BaseException as error:
            # Other lanes may be stuck for good. Told first, the supervisor kills what does not end.
            reason = str(error) if isinstance(error, PoolError) else repr(error)
            self._tell((protocol.BROKEN, PoolError.__name__, reason))
            raise
        finally:
            context.term()  # Ends each slot's recv, and returns when they have closed their sockets.
            for thread in threads:
                thread.join()
            self._segments.close()

    def _guard(self, body: Any, *arguments: Any) -> None:
        try:
            body(*arguments)
        except zmq.ContextTerminated:
            pass
        except BaseException as error:
            self._endings.put(error)

    def _serve(self, slot: int, batches: zmq.Socket[bytes], sink: zmq.Socket[bytes]) -> None:
        pack = msgpack.Packer().pack  # Faster than packb, but it keeps its largest buffer for good.
        with batches, sink:
            while True:
                name, parts = msgpack.unpackb(self._receive(batches), use_list=False)
                self._busy.add(slot)
                timing, outcomes = self._run_batch(name, parts)
                reply = (self._orders.number, slot, timing, outcomes)
                large = any(data and len(data) > protocol.INLINE_BYTES for _, data in outcomes)
                sink.send(msgpack.packb(reply) if large else pack(reply), copy=not large)
                self._busy.discard(slot)

    def _run_batch(self, name: str, parts: Sequence[WirePart]) -> tuple[Timing, list[Outcome]]:
        model, started = self._models[name], time.monotonic()
        if self._huddle:
            self._huddle.place(self._huddles[name], started)
        lane = heapq.heappop(self._free_lanes[name])
        with self._device.active():
            timing, outcomes = model.runners[lane].run(parts, self._segments)
            if not all(layout for layout, _ in outcomes):
                self._free_memory()  # Raises if the job that failed has ruined the CUDA context.
        heapq.heappush(self._free_lanes[name], lane)
        self._huddles[name] = model.only_replays and time.monotonic() - started < SHORT_SECONDS
        return timing, outcomes

    def _receive(self, batches: zmq.Socket[bytes]) -> bytes:
        """A lone caller's next job comes within moments, and to the slot that was used last."""
        if self._companion and not self._busy:
            until = time.monotonic() + spin.SECONDS
            while not self._busy and time.monotonic() < until:
                if spin.has_message(batches):
                    return batches.recv()
                self._companion.give_way()
        if self._companion:
            self._companion.release()
        return batches.recv()

    def _obey(self) -> None:
        poller = linux.Poller()
        poller.register(self._channel, linux.READABLE)
        while poller.poll():
            for kind, *arguments in self._channel.receive():
                if kind == protocol.SEGMENT:
                    self._segments.add(arguments[0], self._channel.take_file())
                elif kind == protocol.DROP:
                    self._segments.drop(arguments[0])
                elif kind == protocol.STOP:
                    self._endings.put(None)

    def _tell(self, message: protocol.Message) -> None:
        self._channel.send_now(msgpack.packb(message))
