"""Check that the driver, the GPUs, CUDA, TensorRT and PyCUDA work together, and name the fix where not."""

import importlib
import importlib.metadata
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import numpy as np

from trtpool.backends import flavour
from trtpool.backends.base import Engine, run
from trtpool.backends.driver import Gpu, driver_version, visible_gpus
from trtpool.build import cache
from trtpool.errors import EngineError, PoolError

TIMEOUT_S = 120

_FIRST_DRIVER_FOR_CUDA = {12: 525, 13: 580}
_INSTALL = "pip install 'trtpool[tensorrt]', or 'trtpool[rtx]' for TensorRT-RTX"
_PYCUDA = (
    "PyCUDA compiles as it installs, and needs the CUDA toolkit's headers and a C++ compiler: "
    "PATH=/usr/local/cuda/bin:$PATH pip install --force-reinstall --no-cache-dir --no-deps pycuda"
)
_DRIVER = "Check nvidia-smi and CUDA_VISIBLE_DEVICES. Reboot after a driver upgrade. Give Docker --gpus all."


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "failed", "skipped"]
    detail: str
    fix: str = ""


def examine() -> Iterator[Finding]:
    """A machine without a GPU is healthy if it can serve on the CPU."""
    yield _check("cache", _writable_cache, "Set TRTPOOL_CACHE to a folder that this user can write to.")
    yield _check(
        "CPU backend", lambda: in_new_process(_run_on_cpu), "pip install --force-reinstall onnxruntime"
    )
    try:
        gpus, cuda = visible_gpus(), driver_version()
    except PoolError as error:
        yield Finding("driver", "failed", str(error), _DRIVER)
        return
    if not gpus or not cuda:
        detail = "no NVIDIA GPU is visible, so pools run on the CPU"
        yield Finding("driver", "skipped", detail, f"If you expected one: {_DRIVER}")
        built = _check("TensorRT", lambda: in_new_process(_build_without_gpu), "")
        yield built if built.state == "ok" else Finding("TensorRT", "skipped", built.detail)
        return

    installed = {
        package.name: package.version for package in importlib.metadata.distributions() if package.name
    }
    libraries = [
        compare_cuda_versions(cuda, installed),
        _check("cuda-bindings", lambda: _version_of("cuda.bindings.driver", "cuda-bindings"), _INSTALL),
        _check("PyCUDA", lambda: _version_of("pycuda.driver", "pycuda"), _PYCUDA),
        _check("TensorRT", flavour.describe, _INSTALL),
    ]
    yield from libraries
    for gpu in gpus:
        yield _check_gpu(gpu, usable=all(finding.state == "ok" for finding in libraries[1:]))


def compare_cuda_versions(driver: tuple[int, int], installed: Mapping[str, str]) -> Finding:
    """A library for a newer major version of CUDA than the driver's fails with "error 35"."""
    supported, have = f"supports CUDA {driver[0]}.{driver[1]}", driver[0]
    for name, version in sorted(installed.items()):
        package = name.lower().replace("_", "-")
        if package == "cuda-bindings":
            need, older = int(version.partition(".")[0]), f"'cuda-bindings=={have}.*'"
        elif match := re.fullmatch(r"(tensorrt(?:-rtx)?)-cu(\d+)", package):
            need, older = int(match[2]), f"{match[1]}-cu{have}"
        else:
            continue
        if need > have:
            fix = f"Upgrade the driver to {_FIRST_DRIVER_FOR_CUDA.get(need, 'the newest')} or later"
            if have in _FIRST_DRIVER_FOR_CUDA:
                fix += f", or replace {package}: pip install {older}"
            return Finding("driver", "failed", f"{supported}, but {package} {version} needs CUDA {need}", fix)
    return Finding("driver", "ok", supported)


def _check_gpu(gpu: Gpu, usable: bool) -> Finding:
    name, (major, minor) = f"GPU {gpu.number}", gpu.capability
    about = f"{gpu.name}, compute capability {major}.{minor}, {gpu.memory / 2**30:.0f} GiB"
    if not usable:
        return Finding(name, "skipped", f"{about}; not tried until the libraries above load")
    fix = "Unless the message says otherwise, see in nvidia-smi whether the GPU is full or held exclusively."
    found = _check(name, lambda: in_new_process(_run_on_gpu, gpu), fix)
    return Finding(name, found.state, f"{about}; {found.detail}", found.fix)


def _check(name: str, probe: Callable[[], str], fix: str) -> Finding:
    try:
        return Finding(name, "ok", probe())
    except (PoolError, ImportError, OSError) as error:
        return Finding(name, "failed", str(error), fix)


def _version_of(module: str, package: str) -> str:
    importlib.import_module(module)
    return importlib.metadata.version(package)


def _writable_cache() -> str:
    cache.folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache.folder()).close()
    return str(cache.folder())


def in_new_process(probe: Callable[..., str], *arguments: object) -> str:
    """Spawned like a worker, so that a library that crashes or hangs is a finding and not the end."""
    context = multiprocessing.get_context("spawn")
    answers, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, probe, *arguments))
    process.start()
    sender.close()
    try:
        if not answers.poll(TIMEOUT_S):
            raise EngineError(f"the test gave no answer in {TIMEOUT_S} s")
        answer: str | PoolError = answers.recv()
        process.join(TIMEOUT_S)
    except EOFError:
        process.join()
        answer = ""
    finally:
        process.kill()
        process.join()
        answers.close()
    if isinstance(answer, PoolError):
        raise answer
    if process.exitcode:
        raise EngineError(f"the test process crashed with exit code {process.exitcode}")
    return answer


def _answer(sender: Connection, probe: Callable[..., str], *arguments: object) -> None:
    with tempfile.TemporaryDirectory(prefix="trtpool-") as scratch:
        os.environ["TRTPOOL_CACHE"] = scratch
        try:
            sender.send(probe(_tiny_model(Path(scratch)), *arguments))
        except Exception as error:
            sender.send(EngineError(str(error)))


def _tiny_model(folder: Path) -> Path:
    import onnx.parser

    path = folder / "tiny.onnx"
    text = '<ir_version: 8, opset_import: ["": 17]> tiny (float[n,4] x) => (float[n,4] y) { y = Add(x, x) }'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def _expect_doubling(engine: Engine) -> None:
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    if not np.array_equal(y := run(engine.open_lane(), {"x": x})["y"], 2 * x):
        raise EngineError(f"{engine.backend} doubled {x.tolist()} to {y.tolist()}")


def _run_on_cpu(model: Path) -> str:
    from trtpool.backends.onnxruntime import OnnxEngine

    _expect_doubling(OnnxEngine(model))
    return f"{OnnxEngine.backend} ran a tiny model"


def _build_without_gpu(model: Path) -> str:
    from trtpool.build.engines import engine_for
    from trtpool.config.model import ModelConfig

    engine_for(ModelConfig(path=model), None)
    return f"{flavour.describe()} built a tiny engine; running it needs a GPU"


def _run_on_gpu(model: Path, gpu: Gpu) -> str:
    from trtpool.backends.cuda import CudaDevice
    from trtpool.backends.tensorrt import TensorRTEngine
    from trtpool.build.engines import engine_for
    from trtpool.config.model import ModelConfig

    with CudaDevice(gpu.number) as device, device.active():
        _expect_doubling(TensorRTEngine(engine_for(ModelConfig(path=model), gpu).plan))
    return "built and ran a tiny engine"
