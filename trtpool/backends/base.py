"""The protocol that a backend implements."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from trtpool.spec import Shape, TensorSpec
from trtpool.tensors import Array, Tensors

Targets = Mapping[str, Sequence[tuple[int, Array]]]
"""For each output, (first row, contiguous array to fill). An array may be shorter along axis 1."""


class Timing(NamedTuple):
    """Seconds that the last batch spent in each stage."""

    copy_in: float
    compute: float
    copy_out: float


class DeviceTensor(NamedTuple):
    """A C-contiguous tensor in GPU memory."""

    address: int
    shape: Shape
    dtype: str


class Lane(Protocol):
    """Runs one batch at a time, for one thread. Lanes of one engine run side by side.

    A batch is `prepare`, an `upload` per input, `execute`, then `fetch` or `deliver`.
    """

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        """Start a batch whose inputs have these shapes."""

    def upload(self, name: str, pieces: Sequence[Array]) -> None:
        """Fill an input with contiguous pieces, one after the other. Rows left over are padding."""

    def execute(self, keep: bool = False) -> Mapping[str, Shape]:
        """Start the model, and return each output's shape. `keep` spends time to make these shapes fast."""

    def fetch(self) -> Tensors:
        """Wait for the outputs. The arrays are the lane's own, valid until its next batch."""

    def deliver(self, targets: Targets) -> None:
        """Copy the outputs straight to where they are wanted, and wait."""

    def timing(self) -> Timing: ...


class GpuLane(Lane, Protocol):
    """A lane whose inputs and outputs can be used by other kernels on its stream."""

    stream: int
    """The CUstream handle."""

    def tensor(self, name: str) -> DeviceTensor:
        """An input after `prepare`, to fill instead of `upload`; or an output after `execute`."""

    def wait(self) -> None:
        """End a batch without `fetch` or `deliver`: wait for everything queued on the stream."""


class Engine(Protocol):
    """A loaded model."""

    backend: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def open_lane(self, urgent: bool = False) -> Lane:
        """The work of an `urgent` lane goes ahead of other lanes' on the device."""

    def save_kernels(self) -> None:
        """Keep whatever has been compiled so far for the next start."""


class Device(Protocol):
    """A GPU with its CUDA context, or the CPU."""

    name: str

    def active(self) -> AbstractContextManager[None]:
        """Make the device current for this thread. Engines and lanes are used only inside it."""


def run(lane: Lane, inputs: Mapping[str, Array], keep: bool = False) -> Tensors:
    """One whole batch. The arrays returned are the caller's."""
    lane.prepare({name: array.shape for name, array in inputs.items()})
    for name, array in inputs.items():
        lane.upload(name, [array if array.flags.c_contiguous else array.copy()])
    lane.execute(keep)
    return {name: array.copy() for name, array in lane.fetch().items()}


def scatter(outputs: Tensors, targets: Targets) -> None:
    """What `Lane.deliver` does, for outputs that are already on the host."""
    for name, pieces in targets.items():
        source = outputs[name]
        for row, piece in pieces:
            rows = source[row : row + len(piece)] if source.ndim else source
            if piece.shape != rows.shape:
                piece[...] = rows[:, : piece.shape[1]]
            elif piece.size > 500 and piece.nbytes < 64 << 10 and piece.dtype.isbuiltin == 1:
                # NumPy would release the GIL from this size on, which costs more than a small copy.
                piece.data.cast("B")[:] = rows.tobytes()
            else:
                piece[...] = rows
