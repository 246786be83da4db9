"""The engine with no server around it, written straight on TensorRT and the CUDA driver.

It shares no code with trtpool's backend, so that a slip there cannot lower the ceiling too.
"""

import ctypes
import math
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from scripts.benchmark.samples import OUTPUT
from trtpool.backends import flavour
from trtpool.tensors import Array

MAX_BATCH = 64


def call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return values[0] if values else None


def pinned(shape: tuple[int, ...]) -> Array:
    nbytes = 4 * math.prod(shape)
    memory = (ctypes.c_char * nbytes).from_address(int(call(cu.cuMemHostAlloc, nbytes, 0)))
    return np.frombuffer(memory, np.float32).reshape(shape)


class Engine:
    """A plan with one float32 input and output, in this thread's CUDA context."""

    def __init__(self, plan: Path, kernels: Path | None) -> None:
        call(cu.cuInit, 0)
        call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, 0)))
        self._trt = trt = flavour.library()
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self._engine is None:
            raise RuntimeError(f"TensorRT cannot load {plan}")
        self.input_shape, self.output_shape = (
            tuple(self._engine.get_tensor_shape(name))[1:] for name in ("input", OUTPUT)
        )
        self._config = None
        if flavour.is_rtx():
            self._config = self._engine.create_runtime_config()
            self._cache = self._config.create_runtime_cache()
            if kernels and kernels.exists():
                self._cache.deserialize(kernels.read_bytes())
            self._config.set_runtime_cache(self._cache)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager

    def context(self) -> Any:
        context = self._engine.create_execution_context(*([self._config] if self._config else []))
        if context is None:
            raise RuntimeError("TensorRT cannot create an execution context")
        return context

    def open_stream(self) -> "Stream":
        return Stream(self)

    def open_loop(self) -> "Loop":
        return Loop(self)


def _enqueue(context: Any, shape: tuple[int, ...], source: Any, target: Any, stream: Any) -> None:
    if not (
        context.set_input_shape("input", shape)
        and context.set_tensor_address("input", int(source))
        and context.set_tensor_address(OUTPUT, int(target))
        and context.execute_async_v3(int(stream))
    ):
        raise RuntimeError(f"TensorRT cannot run a batch of shape {shape}")


class Stream:
    """Replays one batch from pinned memory: copy in, the engine's CUDA graph, copy out."""

    def __init__(self, engine: Engine) -> None:
        self._context = engine.context()
        self._stream = call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._inputs = pinned((MAX_BATCH, *engine.input_shape))
        self._outputs = pinned((MAX_BATCH, *engine.output_shape))
        self._source = call(cu.cuMemAlloc, self._inputs.nbytes)
        self._target = call(cu.cuMemAlloc, self._outputs.nbytes)
        self._graph = None

    def load(self, batch: Array) -> None:
        """Make this the batch that `start` runs."""
        self._inputs[: len(batch)] = batch
        self.result = self._outputs[: len(batch)]
        self.result[:] = np.nan
        self._copy_in = (self._source, self._inputs.ctypes.data, batch.nbytes, self._stream)
        self._copy_out = (self.result.ctypes.data, self._target, self.result.nbytes, self._stream)
        if self._graph is not None:
            call(cu.cuGraphExecDestroy, self._graph)
        _enqueue(self._context, batch.shape, self._source, self._target, self._stream)
        self.wait()
        call(
            cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        self._context.execute_async_v3(int(self._stream))
        self._graph = call(cu.cuGraphInstantiate, call(cu.cuStreamEndCapture, self._stream), 0)

    def start(self) -> None:
        call(cu.cuMemcpyHtoDAsync, *self._copy_in)
        call(cu.cuGraphLaunch, self._graph, self._stream)
        call(cu.cuMemcpyDtoHAsync, *self._copy_out)

    def is_done(self) -> bool:
        return cu.cuStreamQuery(self._stream)[0] != cu.CUresult.CUDA_ERROR_NOT_READY

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self._stream)


class Loop:
    """What most people write first: allocate, copy from ordinary memory, run, copy back, free."""

    def __init__(self, engine: Engine) -> None:
        self._context, self._output_shape = engine.context(), engine.output_shape
        self._stream = call(cu.cuStreamCreate, 0)

    def infer(self, batch: Array) -> Array:
        result = np.empty((len(batch), *self._output_shape), np.float32)
        source, target = call(cu.cuMemAlloc, batch.nbytes), call(cu.cuMemAlloc, result.nbytes)
        call(cu.cuMemcpyHtoDAsync, source, batch.ctypes.data, batch.nbytes, self._stream)
        _enqueue(self._context, batch.shape, source, target, self._stream)
        call(cu.cuMemcpyDtoHAsync, result.ctypes.data, target, result.nbytes, self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        call(cu.cuMemFree, source)
        call(cu.cuMemFree, target)
        return result
