"""Load a TensorRT plan and describe its tensors."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtpool.backends import flavour
from trtpool.errors import EngineError
from trtpool.spec import TensorSpec

if TYPE_CHECKING:
    from trtpool.backends.stream import Stream
    from trtpool.backends.tensorrt_lane import TensorRTLane

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
}


def read_plan(path: Path) -> memoryview:
    """The plan in a file, without the length and JSON that Ultralytics writes in front of it."""
    try:
        data = memoryview(path.read_bytes())
    except OSError as error:
        raise EngineError(f"cannot read {path}: {error.strerror}") from None
    end = 4 + int.from_bytes(data[:4], "little")
    return data[end:] if bytes(data[4:5]) + bytes(data[end - 1 : end]) == b"{}" else data


class TensorRTEngine:
    """A deserialized plan. It belongs to the current CudaDevice, and is closed with it."""

    def __init__(self, plan: Path, runtime_cache: Path | None = None, plugins: Iterable[Path] = ()) -> None:
        from trtpool.backends.cuda import CudaDevice

        trt, log = flavour.library(), flavour.Log()
        flavour.load_plugins(plugins)
        self.backend = flavour.describe()
        self._runtime = trt.Runtime(log.logger)
        data = read_plan(plan)
        self.engine: Any = self._runtime.deserialize_cuda_engine(data) if data else None
        if self.engine is None:
            raise EngineError(
                f"{self.backend} cannot load {plan}: {log.reason() if data else 'the file is empty'}. "
                "A plan only loads with the library, version and kind of GPU that built it: rebuild it "
                "here with `trtpool build model.onnx`, or serve the ONNX file itself"
            )
        self._lanes: list[TensorRTLane] = []
        self.streams: list[Stream] = []
        CudaDevice.current.before_detach(self.close)

        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        fed = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.profiles = range(self.engine.num_optimization_profiles)
        self.inputs = tuple(self._describe(name, is_input=True) for name in fed)
        self.outputs = tuple(self._describe(name, is_input=False) for name in names if name not in fed)
        self.on_host = {n for n in names if self.engine.get_tensor_location(n) == trt.TensorLocation.HOST}
        """Shape tensors: their values decide other tensors' shapes, and TensorRT reads them on the CPU."""

        self.needs_graphs = flavour.needs_graphs(CudaDevice.current.capability)
        self._cache_path = runtime_cache
        self._cached = runtime_cache.read_bytes() if runtime_cache and runtime_cache.exists() else b""
        self.contexts = flavour.Contexts(self.engine, self._cached)

    def _describe(self, name: str, is_input: bool) -> TensorSpec:
        engine = self.engine
        dtype, layout = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name).name
        if dtype not in _DTYPES or layout != "LINEAR":
            raise EngineError(
                f"the tensor {name!r} is {dtype} in {layout} format, which no NumPy array holds; "
                f"rebuild with LINEAR inputs and outputs of {', '.join(_DTYPES)}"
            )
        shape = tuple(engine.get_tensor_shape(name))
        ranges = tuple(self._range(name, shape, profile) for profile in self.profiles if is_input)
        return TensorSpec(name, _DTYPES[dtype], shape, ranges=ranges)

    def _range(self, name: str, shape: tuple[int, ...], profile: int) -> Any:
        if -1 not in shape:
            return shape, shape
        low, _, high = self.engine.get_tensor_profile_shape(name, profile)
        return tuple(low), tuple(high)

    def open_lane(self, urgent: bool = False) -> "TensorRTLane":
        from trtpool.backends.tensorrt_lane import TensorRTLane

        self._lanes.append(TensorRTLane(self, urgent))
        return self._lanes[-1]

    def save_kernels(self) -> None:
        """Keep what RTX has compiled, so that the next start compiles nothing."""
        kernels = self.contexts.compiled_kernels()
        if self._cache_path is None or len(kernels) <= len(self._cached):
            return
        draft = self._cache_path.with_suffix(f".{os.getpid()}.tmp")
        try:
            draft.write_bytes(kernels)
            draft.replace(self._cache_path)
            self._cached = kernels
        except OSError as error:
            logging.getLogger("trtpool").warning("cannot keep the compiled kernels: %s", error)

    def close(self) -> None:
        """Free the engine and its lanes now. It never raises: after a fatal error every CUDA call fails."""
        while self._lanes:
            self._lanes.pop().close()
        for name in ("contexts", "engine", "_runtime"):  # Each must go before the next.
            vars(self).pop(name, None)
