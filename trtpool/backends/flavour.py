"""The installed TensorRT, and every way in which `tensorrt` 10, `tensorrt` 11 and `tensorrt_rtx` differ."""

import collections
import ctypes
import importlib
import importlib.util
import logging
import os
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from trtpool.backends.driver import Gpu
from trtpool.errors import DeviceError, EngineError

FLAVOURS = ("tensorrt", "tensorrt_rtx")
_INSTALL = "install one with `pip install 'trtpool[tensorrt]'` or `pip install 'trtpool[rtx]'`"


@cache
def library() -> Any:
    """The module that TRTPOOL_TENSORRT names, or else the first of FLAVOURS that is installed."""
    wanted = [name] if (name := os.environ.get("TRTPOOL_TENSORRT")) else FLAVOURS
    found = next((name for name in wanted if name in FLAVOURS and importlib.util.find_spec(name)), None)
    if found is None:
        raise DeviceError(f"found no TensorRT (looked for {' and '.join(wanted)}); {_INSTALL}")
    try:
        module = importlib.import_module(found)
    except (ImportError, OSError) as error:
        raise DeviceError(f"{found} is installed but cannot be loaded ({error}); {_INSTALL}") from None
    check_version(found, module.__version__)
    return module


def is_rtx() -> bool:
    return bool(library().__name__ == "tensorrt_rtx")


def describe() -> str:
    return f"{library().__name__} {library().__version__}"


def check_version(flavour: str, version: str, capability: tuple[int, int] | None = None) -> None:
    """Raise DeviceError, naming what to install, if this library cannot serve (on a GPU of this kind)."""
    release = tuple(int(part) for part in version.split(".")[:2])
    if flavour == "tensorrt" and release < (10, 3):
        raise DeviceError(f"TensorRT {version} is too old: trtpool needs 10.3 or later; {_INSTALL}")
    if flavour == "tensorrt_rtx" and release >= (1, 7) and capability == (9, 0):
        raise DeviceError(
            f"TensorRT-RTX {version} does not run on Hopper GPUs (H100, H200); use "
            "`pip install 'trtpool[tensorrt]'`, or `pip install tensorrt-rtx-cu13==1.6.1.120`"
        )


def check_supports(gpu: Gpu) -> None:
    check_version(library().__name__, library().__version__, gpu.capability)


class Log:
    """TensorRT reports most failures by returning None or False, and tells only its logger why.

    It also ignores every logger but the first, so all instances share one. Each instance reports
    the errors that came after it was made.
    """

    def __init__(self) -> None:
        self.logger = _logger()
        """The ILogger to give to builders, parsers and runtimes."""
        self.logger.errors.clear()

    def reason(self) -> str:
        return "; ".join(dict.fromkeys(self.logger.errors.copy())) or "TensorRT gave no reason"


@cache
def _logger() -> Any:
    trt = library()

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: collections.deque[str] = collections.deque(maxlen=8)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message.strip())
            elif severity == trt.ILogger.Severity.WARNING:
                logging.getLogger("trtpool").debug("TensorRT: %s", message)

    return Logger()


def load_plugins(paths: Iterable[Path]) -> None:
    """Register NVIDIA's own plugins, and those in the given shared libraries."""
    trt = library()
    if not is_rtx():
        trt.init_libnvinfer_plugins(_logger(), "")
    for path in paths:
        _load_plugin(path)


@cache
def _load_plugin(path: Path) -> None:
    # Older plugins register themselves as they load; newer ones export getCreators for the registry.
    try:
        plugin = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise EngineError(f"cannot load the plugin library {path}: {error}") from None
    log = Log()
    if hasattr(plugin, "getCreators") and not library().get_plugin_registry().load_library(str(path)):
        logging.getLogger("trtpool").debug("%s registered nothing new: %s", path, log.reason())


def create_network(builder: Any) -> Any:
    """A strongly typed network: precision comes from the ONNX graph. Only version 10 needs telling."""
    flag = getattr(library().NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def target_gpu(config: Any, capability: tuple[int, int] | None) -> None:
    """Aim a builder config at the current GPU, or with None at every GPU that RTX supports."""
    if is_rtx() and capability:
        config.num_compute_capabilities = 1
        config.set_compute_capability(library().ComputeCapability.CURRENT, 0)
    elif not is_rtx() and not capability:
        raise DeviceError("TensorRT needs a GPU to build an engine; TensorRT-RTX (`trtpool[rtx]`) does not")


def needs_graphs(capability: tuple[int, int]) -> bool:
    """Whether a run that is merely enqueued can give wrong answers; see `capture`."""
    return is_rtx() and capability >= (9, 0)


class Contexts:
    """Makes an engine's execution contexts, which bring no activation memory of their own.

    RTX compiles kernels at run time, for each shape it meets. Its contexts share one cache of them.
    """

    def __init__(self, engine: Any, kernels: bytes) -> None:
        self._engine = engine
        self._kernels = None
        self._configs: list[Any] = []
        self.in_turn: AbstractContextManager[Any] = threading.Lock() if is_rtx() else nullcontext()
        """Held to enqueue: RTX has failed a run ("No plan found") while several lanes met new shapes."""
        if is_rtx():
            self._configs.append(engine.create_runtime_config())
            self._kernels = self._configs[0].create_runtime_cache()
            if kernels:
                self._kernels.deserialize(kernels)  # A cache from another driver or GPU is ignored.

    def create(self, for_graph: bool) -> Any:
        """A graph keeps the kernels it was captured with, so its context waits for the best ones."""
        trt = library()
        own_memory = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._kernels is None:
            return self._engine.create_execution_context(own_memory)
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(own_memory)
        config.set_runtime_cache(self._kernels)
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if for_graph else strategies.LAZY
        )
        self._configs.append(config)  # It must outlive the context.
        return self._engine.create_execution_context(config)

    def compiled_kernels(self) -> bytes:
        return bytes(self._kernels.serialize()) if self._kernels is not None else b""
