"""One stream's worth of TensorRT: copy in, run, copy out."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trtpool.backends.base import DeviceTensor, Targets, scatter
from trtpool.backends.cuda import PinnedBuffer, address_of, cu
from trtpool.backends.stream import COMPUTED, COPIED, STARTED, Stream
from trtpool.backends.tensorrt_binding import Bindings
from trtpool.spec import Shape
from trtpool.tensors import Array, Tensors, layout_of

if TYPE_CHECKING:
    from trtpool.backends.tensorrt import TensorRTEngine

STAGE_BELOW = 64 << 10
"""Pieces smaller than this cost less to gather on the CPU than to copy to or from the GPU one by one."""


class TensorRTLane:
    """A `GpuLane`."""

    def __init__(self, engine: "TensorRTEngine", urgent: bool) -> None:
        self._stream = Stream(urgent, engine.streams)
        self.stream, self.wait, self.timing = self._stream.handle, self._stream.wait, self._stream.timing
        self._bindings = Bindings(engine, self._stream)
        self._dtypes = {spec.name: spec.dtype for spec in engine.inputs + engine.outputs}
        self._staging = {spec.name: PinnedBuffer() for spec in engine.inputs}
        self._results = PinnedBuffer()
        self._inputs: Mapping[str, Shape] = {}
        self._outputs: Mapping[str, Shape] = {}

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        self._inputs = shapes
        for name, shape in shapes.items():
            self._bindings.reserve(name, shape)
        self._stream.mark(STARTED)

    def upload(self, name: str, pieces: Sequence[Array]) -> None:
        buffer, nbytes = self._bindings.buffers[name], self._bindings.nbytes(name, self._inputs[name])
        filled = sum([piece.nbytes for piece in pieces])
        if isinstance(buffer, PinnedBuffer):
            buffer.array.data[:nbytes] = _joined(pieces).ljust(nbytes, b"\0")
            return
        if filled < STAGE_BELOW * len(pieces):
            staging = self._staging[name]
            staging.reserve(max(filled, 4 * STAGE_BELOW))
            staging.array.data[:filled] = _joined(pieces)
            self._stream.copy(buffer.address, staging.address, filled)
        else:
            target = buffer.address
            for piece in pieces:
                source = address_of(piece)
                self._stream.copy(target, source, piece.nbytes, host=source)
                target += piece.nbytes
        self._stream.zero(buffer.address + filled, nbytes - filled)

    def execute(self, keep: bool = False) -> Mapping[str, Shape]:
        self._stream.mark(COPIED)
        try:
            self._outputs = self._bindings.launch(self._inputs, keep)
        except BaseException:
            self.wait()  # The uploads may still be reading memory that a failed job gives back.
            raise
        self._stream.mark(COMPUTED)
        return self._outputs

    def tensor(self, name: str) -> DeviceTensor:
        shape = self._inputs[name] if name in self._inputs else self._outputs[name]
        return DeviceTensor(self._bindings.buffers[name].address, shape, self._dtypes[name])

    def fetch(self) -> Tensors:
        layout = layout_of(tuple([(name, self._dtypes[name], s) for name, s in self._outputs.items()]))
        self._results.reserve(layout.nbytes)
        self._stream.before_download()
        for field in layout.fields:
            source = self._bindings.buffers[field.name].address
            nbytes = self._bindings.nbytes(field.name, field.shape)
            self._stream.copy(self._results.address + field.offset, source, nbytes)
        outputs = layout.views(self._results.array)
        self.wait()
        return outputs

    def deliver(self, targets: Targets) -> None:
        total = sum([self._bindings.nbytes(name, shape) for name, shape in self._outputs.items()])
        if total < STAGE_BELOW * sum(map(len, targets.values())):
            scatter(self.fetch(), targets)
            return
        self._stream.before_download()
        for name, pieces in targets.items():
            source, row_shape = self._bindings.buffers[name].address, self._outputs[name][1:]
            row_bytes = self._bindings.nbytes(name, row_shape)
            for first, piece in pieces:
                is_contiguous = piece.shape[1:] == row_shape or len(piece) == 1
                for row, run in enumerate([piece] if is_contiguous else piece, first):
                    target = address_of(run)
                    self._stream.copy(target, source + row * row_bytes, run.nbytes, host=target)
        self.wait()

    def close(self) -> None:
        cu.cuStreamSynchronize(self.stream)
        self._bindings.close()
        for buffer in (self._results, *self._staging.values()):
            buffer.release()


def _joined(pieces: Sequence[Array]) -> bytes:
    return b"".join([piece.tobytes() for piece in pieces])
