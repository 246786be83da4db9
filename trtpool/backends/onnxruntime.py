"""The CPU backend: ONNX Runtime behind the same protocol."""

import contextlib
import ctypes
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from trtpool.backends.base import Targets, Timing, scatter
from trtpool.errors import EngineError, JobError
from trtpool.spec import Shape, TensorSpec
from trtpool.tensors import Array, Tensors, dtype_of

_TYPE_NAMES = {"float": "float32", "double": "float64"}
_ONNX_BFLOAT16 = 16
_CRASHING_OPTIMIZERS = ["FuseFp16InitializerToFp32NodeTransformer"]
"""ONNX Runtime 1.32 segfaults in these as it loads PyTorch's attention layers in FP16."""


class CpuDevice(contextlib.nullcontext["CpuDevice"]):
    name = "cpu"

    def __init__(self) -> None:
        super().__init__(self)

    def active(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class OnnxEngine:
    backend = f"onnxruntime {ort.__version__}"

    def __init__(self, path: Path, threads: int = 0) -> None:
        """`threads` is how many one run may use; 0 means every core."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # An idle pool uses no CPU.
        # On processors without VNNI, the default INT8 kernels overflow and give wrong answers.
        options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self.session = ort.InferenceSession(
                path, options, providers=["CPUExecutionProvider"], disabled_optimizers=_CRASHING_OPTIMIZERS
            )
            self.inputs = tuple(map(_describe, self.session.get_inputs()))
            self.outputs = tuple(map(_describe, self.session.get_outputs()))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise EngineError(f"ONNX Runtime cannot load {path}: {error}") from None

    def open_lane(self, urgent: bool = False) -> "OnnxLane":
        return OnnxLane(self)

    def save_kernels(self) -> None:
        """Nothing is compiled."""


def _describe(tensor: Any) -> TensorSpec:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    dtype = dtype_of(_TYPE_NAMES.get(element, element)).name
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return TensorSpec(tensor.name, dtype, shape, tuple(s if isinstance(s, str) else "" for s in tensor.shape))


class OnnxLane:
    def __init__(self, engine: OnnxEngine) -> None:
        self._session = engine.session
        self._names = [spec.name for spec in engine.outputs]
        self._dtypes = [dtype_of(spec.dtype) for spec in engine.outputs]
        has_bfloat16 = any(spec.dtype == "bfloat16" for spec in engine.inputs + engine.outputs)
        self._run = self._run_with_bfloat16 if has_bfloat16 else self._session.run
        self._shapes: Mapping[str, Shape] = {}
        self._inputs: Tensors = {}
        self._outputs: Tensors = {}
        self._started = self._copied = self._computed = self._done = 0.0

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        self._started = time.perf_counter()
        self._shapes, self._inputs = shapes, {}

    def upload(self, name: str, pieces: Sequence[Array]) -> None:
        shape = self._shapes[name]
        if pieces[0].shape == shape:
            self._inputs[name] = pieces[0]
            return
        padding = np.zeros((shape[0] - sum(map(len, pieces)), *shape[1:]), pieces[0].dtype)
        self._inputs[name] = np.concatenate([*pieces, padding])

    def execute(self, keep: bool = False) -> Mapping[str, Shape]:
        self._copied = time.perf_counter()
        inputs, self._inputs = self._inputs, {}  # Views of a client's memory must not outlive the batch.
        try:
            self._outputs = dict(zip(self._names, self._run(self._names, inputs), strict=True))
        except Exception as error:
            raise JobError(f"ONNX Runtime could not run the batch: {error}") from None
        self._computed = self._done = time.perf_counter()
        return {name: array.shape for name, array in self._outputs.items()}

    def _run_with_bfloat16(self, names: list[str], inputs: Tensors) -> list[Array]:
        """ONNX Runtime knows no NumPy type for bfloat16, so tensors cross as raw memory."""
        values = {
            name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
            if array.dtype == dtype_of("bfloat16")
            else ort.OrtValue.ortvalue_from_numpy(array)
            for name, array in inputs.items()
        }
        return [
            np.ndarray(value.shape(), dtype, ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
            for value, dtype in zip(
                self._session.run_with_ort_values(names, values), self._dtypes, strict=True
            )
        ]

    def fetch(self) -> Tensors:
        outputs, self._outputs = self._outputs, {}
        return outputs

    def deliver(self, targets: Targets) -> None:
        scatter(self.fetch(), targets)
        self._done = time.perf_counter()

    def timing(self) -> Timing:
        return Timing(
            self._copied - self._started, self._computed - self._copied, self._done - self._computed
        )
