"""Tie execution contexts to one lane's buffers, for given input shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trtpool.backends import flavour
from trtpool.backends.capture import capture
from trtpool.backends.cuda import DeviceBuffer, PinnedBuffer, check, cu
from trtpool.backends.stream import Stream
from trtpool.errors import DeviceError, InputError, JobError
from trtpool.spec import Shape
from trtpool.tensors import dtype_of

if TYPE_CHECKING:
    from trtpool.backends.tensorrt import TensorRTEngine


@dataclass
class Run:
    """A context that has run with these input shapes, and is still set to them."""

    inputs: tuple[Shape, ...]
    context: Any
    outputs: dict[str, Shape]
    graph: int = 0
    """A capture of it, which replays those shapes at fixed addresses."""


class Bindings:
    """A lane's buffers, and the contexts and CUDA graphs that point into them."""

    def __init__(self, engine: "TensorRTEngine", stream: Stream) -> None:
        self._engine, self._stream, self._replay = engine, stream.handle, stream.launch
        specs = engine.inputs + engine.outputs
        self.itemsize = {spec.name: dtype_of(spec.dtype).itemsize for spec in specs}
        self.buffers = {s.name: PinnedBuffer() if s.name in engine.on_host else DeviceBuffer() for s in specs}
        self._activations = DeviceBuffer()
        self._activations.reserve(engine.engine.device_memory_size_v2)
        self._contexts: dict[int, Any] = {}
        self._kept: dict[tuple[Shape, ...], Run] = {}
        self._last: Run | None = None
        self._is_capturable: bool | None = None
        self._allocator = _output_allocator(self.buffers)

    def nbytes(self, name: str, shape: Shape) -> int:
        return math.prod(shape) * self.itemsize[name]

    def reserve(self, name: str, shape: Shape) -> None:
        # Warm-up runs the largest shapes first, so buffers move only before there are graphs to lose.
        if self.buffers[name].reserve(self.nbytes(name, shape)):
            self._drop_graphs()

    def launch(self, shapes: Mapping[str, Shape], keep: bool = False) -> dict[str, Shape]:
        """Queue one run, and return the outputs' shapes. With `keep`, keep a graph of it if possible."""
        engine = self._engine
        inputs = tuple([shapes[spec.name] for spec in engine.inputs])
        if run := self._kept.get(inputs):
            self._replay(run.graph)
            return run.outputs
        last, self._last = self._last, None
        if last and last.inputs == inputs and not keep and self._replay_once(last):
            return last.outputs
        with engine.contexts.in_turn:
            context, outputs = self._bind(shapes, keep)
        self._enqueue(context)  # TensorRT does what new shapes need only in a run that is not captured.
        if sized_by_data := [name for name, shape in outputs.items() if -1 in shape]:
            check(cu.cuStreamSynchronize(self._stream))
            return outputs | {name: self._allocator.shapes[name] for name in sized_by_data}
        if keep and not engine.on_host and (graph := self._capture(context)):
            self._kept[inputs] = Run(inputs, context, outputs, graph)
            self._replay(graph)
        elif engine.needs_graphs:
            self._replay_once(Run(inputs, context, outputs))
        return outputs

    def _replay_once(self, run: Run) -> bool:
        """From a graph that is not kept, since the context may go on to other shapes or better kernels."""
        if graph := self._capture(run.context):
            self._replay(graph)
            check(cu.cuGraphExecDestroy(graph))  # It is freed when it has run.
            self._last = None if self._engine.on_host else run
        return bool(graph)

    def _bind(self, shapes: Mapping[str, Shape], for_graph: bool) -> tuple[Any, dict[str, Shape]]:
        engine, log = self._engine, flavour.Log()
        for profile in engine.profiles:
            if all(spec.fits(shapes[spec.name], profile) for spec in engine.inputs):
                context = self._context(profile, for_graph)
                if self._set_inputs(context, shapes):
                    return context, {
                        spec.name: self._set_output(context, spec.name) for spec in engine.outputs
                    }
        raise InputError(f"the engine refuses inputs of shapes {dict(shapes)}: {log.reason()}")

    def _context(self, profile: int, for_graph: bool) -> Any:
        if not for_graph and profile in self._contexts:
            return self._contexts[profile]
        log = flavour.Log()
        context = self._engine.contexts.create(for_graph)
        if context is None or (profile and not context.set_optimization_profile_async(profile, self._stream)):
            raise DeviceError(f"cannot create an execution context: {log.reason()}")
        context.set_device_memory(self._activations.address, self._activations.capacity)
        if not for_graph:  # Changing a context's shapes would spoil its graph.
            self._contexts[profile] = context
        return context

    def _set_inputs(self, context: Any, shapes: Mapping[str, Shape]) -> bool:
        for name, shape in shapes.items():
            if not (
                context.set_input_shape(name, shape)
                and context.set_tensor_address(name, self.buffers[name].address)
            ):
                return False
        try:
            return not context.infer_shapes()
        except RuntimeError:
            return False

    def _set_output(self, context: Any, name: str) -> Shape:
        shape = tuple(context.get_tensor_shape(name))
        if -1 in shape:
            context.set_output_allocator(name, self._allocator)
        else:
            self.reserve(name, shape)
            context.set_tensor_address(name, self.buffers[name].address)
        return shape

    def _enqueue(self, context: Any) -> None:
        log = flavour.Log()
        if not self._execute(context):
            check(cu.cuStreamSynchronize(self._stream))  # A fatal error is sticky, and shows here.
            raise JobError(f"TensorRT could not run the batch: {log.reason()}")

    def _capture(self, context: Any) -> int:
        """0 for an engine that cannot be captured, such as one with loops. The enqueued run then stands."""
        if self._is_capturable is False:
            return 0
        check(cu.cuStreamSynchronize(self._stream))
        graph = capture(self._stream, lambda: self._execute(context))
        self._is_capturable = self._is_capturable or bool(graph)
        return graph

    def _execute(self, context: Any) -> bool:
        with self._engine.contexts.in_turn:
            return bool(context.execute_async_v3(self._stream))

    def _drop_graphs(self) -> None:
        self._last = None
        while self._kept:
            cu.cuGraphExecDestroy(self._kept.popitem()[1].graph)

    def close(self) -> None:
        self._drop_graphs()
        self._contexts.clear()
        for buffer in (self._activations, *self.buffers.values()):
            buffer.release()


def _output_allocator(buffers: Mapping[str, DeviceBuffer]) -> Any:
    """Gives memory to outputs whose size only the run itself reveals, and notes their shapes."""
    trt = flavour.library()

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, Shape] = {}

        def reallocate_output_async(
            self, name: str, memory: int, size: int, *alignment_and_stream: int
        ) -> int:
            buffers[name].reserve(size)
            return buffers[name].address

        reallocate_output = reallocate_output_async

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
