"""The model inside Triton's and Mosec's worker processes.

It runs on trtpool's own backend and picture pipeline (pinned buffers, a CUDA graph for each batch
size, the same decoder), so the comparison is between the servers and not between engine wrappers.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scripts.benchmark.samples import LONGEST, OUTPUT
from scripts.benchmark.workload import CLASSES, PICTURES
from trtpool.backends.base import run
from trtpool.config import ModelConfig, parse
from trtpool.spec import ModelSpec, Shape
from trtpool.tensors import Array, Tensors

# A pool's own steps, so that the kernels it compiled serve here too.
BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
TEXT_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
LENGTHS = (32, 64, 128, LONGEST)
READY = "the runner is ready"


class Runner:
    def __init__(self, description: str) -> None:
        """`description` is JSON: the `engine` and `kernels` files, and the `model`'s settings in a pool."""
        wanted = json.loads(description)
        config = parse(ModelConfig, wanted["model"], Path.cwd())
        self._cleanup = contextlib.ExitStack()
        self._on_gpu = wanted["kernels"] is not None
        if self._on_gpu:
            from trtpool.backends.cuda import CudaDevice, PinnedBuffer
            from trtpool.backends.tensorrt import TensorRTEngine

            self._cleanup.enter_context(self._cleanup.enter_context(CudaDevice(0)).active())
            engine = TensorRTEngine(Path(wanted["engine"]), Path(wanted["kernels"]))
            self._pinned = {spec.name: PinnedBuffer() for spec in engine.inputs}
        else:
            from trtpool.backends.onnxruntime import OnnxEngine

            engine = OnnxEngine(Path(wanted["engine"]), threads=1)
        self._lane, self._inputs, self._is_text = engine.open_lane(), engine.inputs, bool(config.pad)
        self._batch_sizes = TEXT_BATCH_SIZES if self._is_text else BATCH_SIZES

        for shape in self._shapes():
            run(self._lane, {spec.name: np.ones(shape, spec.dtype) for spec in engine.inputs}, keep=True)
        for spec in engine.inputs:
            self._staging(spec.name, self._shapes()[0], spec.dtype)
        engine.save_kernels()
        self._stages = None
        if config.image:
            from trtpool.worker.stages import Stages

            spec = ModelSpec("peer", engine.inputs, engine.outputs, merge=True, batch_sizes=BATCH_SIZES)
            self._stages = Stages(config, spec, self._lane, self._tensors, self._on_gpu)
            self._stages.warm()
        print(READY, flush=True)

    def _shapes(self) -> list[Shape]:
        """Largest first, so that no buffer moves under a graph."""
        tails = [(length,) for length in LENGTHS] if self._is_text else [self._inputs[0].shape[1:]]
        return sorted(
            ((rows, *tail) for rows in self._batch_sizes for tail in tails), key=math.prod, reverse=True
        )

    def __call__(self, requests: Sequence[Tensors]) -> Iterator[Tensors]:
        """Each request's outputs, valid until the next is asked for."""
        rows = max(len(next(iter(request.values()))) for request in requests)
        step = BATCH_SIZES[-1] // rows
        for batch in itertools.batched(requests, step):
            yield from self._pictures(batch) if self._stages else self._tensors(batch)

    def _pictures(self, requests: Sequence[Tensors]) -> list[Tensors]:
        from trtpool.worker.stages import Job

        results = self._stages.run([Job(list(request[PICTURES])) for request in requests])
        for result in results:
            if isinstance(result, Exception):
                raise result
        return [{CLASSES: result[CLASSES]} for result in results]

    def _tensors(self, requests: Sequence[Tensors]) -> list[Tensors]:
        shapes = [request[self._inputs[0].name].shape for request in requests]
        ends = list(itertools.accumulate(shape[0] for shape in shapes))
        places = [
            (slice(end - shape[0], end), slice(shape[1])) for end, shape in zip(ends, shapes, strict=True)
        ]
        tail = (_bucket(LENGTHS, max(shape[1] for shape in shapes)),) if self._is_text else shapes[0][1:]
        shape = (_bucket(self._batch_sizes, ends[-1]), *tail)

        self._lane.prepare({spec.name: shape for spec in self._inputs})
        for spec in self._inputs:
            batch = self._staging(spec.name, shape, spec.dtype)
            if self._is_text:
                batch[:] = 0
            for request, place in zip(requests, places, strict=True):
                batch[place] = request[spec.name]
            self._lane.upload(spec.name, [batch[: ends[-1]]])
        self._lane.execute()
        output = self._lane.fetch()[OUTPUT]
        return [{OUTPUT: output[place if self._is_text else place[0]]} for place in places]

    def _staging(self, name: str, shape: Shape, dtype: str) -> Array:
        if not self._on_gpu:
            return np.empty(shape, dtype)
        self._pinned[name].reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.ndarray(shape, dtype, self._pinned[name].array)


def _bucket(sizes: Sequence[int], size: int) -> int:
    return next(bucket for bucket in sizes if bucket >= size)


def compile_kernels(description: str) -> None:
    Runner(description)._cleanup.close()
