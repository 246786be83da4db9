"""One stream's worth of TensorRT: copy in, run, copy out."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtpool.backends.base import DeviceTensor, Targets, Timing, scatter
from trtpool.backends.cuda import CudaDevice, PinnedBuffer, address_of, check, cu
from trtpool.backends.tensorrt_binding import Bindings
from trtpool.spec import Shape
from trtpool.tensors import Array, Tensors, layout_of

if TYPE_CHECKING:
    from trtpool.backends.tensorrt import TensorRTEngine

STAGE_BELOW = 64 << 10
"""Pieces smaller than this cost less to gather on the CPU than to copy to or from the GPU one by one."""
MAX_STAGED = 4 << 20


class TensorRTLane:
    """A `GpuLane`."""

    def __init__(self, engine: "TensorRTEngine", urgent: bool) -> None:
        normal, highest = check(cu.cuCtxGetStreamPriorityRange())
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = check(cu.cuStreamCreateWithPriority(flags, highest if urgent else normal))
        self.stream = int(self._stream)
        self._bindings = Bindings(engine, self.stream)
        self._dtypes = {spec.name: spec.dtype for spec in engine.inputs + engine.outputs}
        self._on_host = engine.on_host
        self._staging = {spec.name: PinnedBuffer() for spec in engine.inputs}
        self._results = PinnedBuffer()
        self._started, self._copied, self._computed, self._done = (
            check(cu.cuEventCreate(0)) for _ in range(4)
        )
        self._wakeup = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC))
        self._running = CudaDevice.current.running
        self._inputs: Mapping[str, Shape] = {}
        self._outputs: Mapping[str, Shape] = {}

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        self._inputs = shapes
        for name, shape in shapes.items():
            self._bindings.reserve(name, shape)
        cu.cuEventRecord(self._started, self._stream)

    def upload(self, name: str, pieces: Sequence[Array]) -> None:
        buffer, nbytes = self._bindings.buffers[name], self._bindings.nbytes(name, self._inputs[name])
        if isinstance(buffer, PinnedBuffer):
            _gather(pieces, buffer, nbytes)
        elif (
            pieces
            and sum([piece.nbytes for piece in pieces]) < STAGE_BELOW * len(pieces)
            and nbytes < MAX_STAGED
        ):
            staging = self._staging[name]
            staging.reserve(nbytes)
            _gather(pieces, staging, nbytes)
            check(cu.cuMemcpyHtoDAsync(buffer.address, staging.address, nbytes, self._stream))
        else:
            # From memory that is not page-locked yet, the driver stages the copy itself.
            filled = 0
            for piece in pieces:
                check(
                    cu.cuMemcpyHtoDAsync(
                        buffer.address + filled, address_of(piece), piece.nbytes, self._stream
                    )
                )
                filled += piece.nbytes
            if filled < nbytes:
                check(cu.cuMemsetD8Async(buffer.address + filled, 0, nbytes - filled, self._stream))

    def execute(self, keep: bool = False) -> Mapping[str, Shape]:
        cu.cuEventRecord(self._copied, self._stream)
        try:
            self._outputs = self._bindings.launch(self._inputs, keep)
        except BaseException:
            self.wait()  # The uploads may still be reading memory that a failed job gives back.
            raise
        cu.cuEventRecord(self._computed, self._stream)
        return self._outputs

    def tensor(self, name: str) -> DeviceTensor:
        shape = self._inputs[name] if name in self._inputs else self._outputs[name]
        return DeviceTensor(self._bindings.buffers[name].address, shape, self._dtypes[name])

    def fetch(self) -> Tensors:
        layout = layout_of(
            tuple([(name, self._dtypes[name], shape) for name, shape in self._outputs.items()])
        )
        self._results.reserve(layout.nbytes)
        for field in layout.fields:
            self._download(
                field.name,
                0,
                self._results.address + field.offset,
                self._bindings.nbytes(field.name, field.shape),
            )
        self.wait()
        return layout.views(self._results.array)

    def deliver(self, targets: Targets) -> None:
        total = sum([self._bindings.nbytes(name, shape) for name, shape in self._outputs.items()])
        if total < STAGE_BELOW * sum(map(len, targets.values())):
            scatter(self.fetch(), targets)
            return
        for name, pieces in targets.items():
            row_shape = self._outputs[name][1:]
            row_bytes = self._bindings.nbytes(name, row_shape)
            for first, piece in pieces:
                for row, run in enumerate([piece] if piece.shape[1:] == row_shape else piece, first):
                    self._download(name, row * row_bytes, address_of(run), run.nbytes)
        self.wait()

    def _download(self, name: str, offset: int, target: int, nbytes: int) -> None:
        if nbytes:
            check(
                cu.cuMemcpyAsync(target, self._bindings.buffers[name].address + offset, nbytes, self._stream)
            )

    def wait(self) -> None:
        """A lone batch spins, for the latency. With others to keep the GPU busy, the thread sleeps."""
        cu.cuEventRecord(self._done, self._stream)
        event = self._wakeup if self._running else self._done
        if event is self._wakeup:
            cu.cuEventRecord(event, self._stream)
        self._running.add(self)
        try:
            check(cu.cuEventSynchronize(event))
        finally:
            self._running.discard(self)

    def timing(self) -> Timing:
        def seconds(start: object, end: object) -> float:
            return (cu.cuEventElapsedTime(start, end)[1] or 0.0) / 1000

        return Timing(
            seconds(self._started, self._copied),
            seconds(self._copied, self._computed),
            seconds(self._computed, self._done),
        )

    def close(self) -> None:
        cu.cuStreamSynchronize(self._stream)
        self._bindings.close()
        for buffer in (self._results, *self._staging.values()):
            buffer.release()


def _gather(pieces: Sequence[Array], buffer: PinnedBuffer, nbytes: int) -> None:
    data = b"".join([piece.tobytes() for piece in pieces])
    buffer.array[: len(data)] = np.frombuffer(data, np.uint8)
    buffer.array[len(data) : nbytes] = 0
