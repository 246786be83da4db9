"""Models, reference answers and engines, made once and kept in the work folder."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmark import samples, workload
from scripts.benchmark.ceiling import EngineFile
from scripts.benchmark.server import REPOSITORY
from trtpool.bench.load import processes
from trtpool.config import ModelConfig, parse
from trtpool.tensors import Tensors

PATIENCE = 300

TRIVIAL = {
    "double": "g (float[N, 16] input) => (float[N, 16] output) { output = Add(input, input) }",
    "affine": """g (float[N, M, 16] input) => (float[N, M, 16] output) <float one = {1}>
        { twice = Add(input, input) output = Add(twice, one) }""",
    "corner": """g (float[N, 3, 224, 224] input) => (float[N, 3, 2, 2] output)
        <int64[2] starts = {100, 100}, int64[2] ends = {102, 102}, int64[2] axes = {2, 3}>
        { output = Slice(input, starts, ends, axes) }""",
}


class Helper:
    """Calls functions in a process of its own, so that a crash or a hang there costs only that call."""

    def __init__(self) -> None:
        self._executor = ProcessPoolExecutor(1, processes)
        self._pid = self._executor.submit(os.getpid).result()

    def call[T](self, function: Callable[..., T], *arguments: Any, timeout: float = PATIENCE) -> T:
        return self._executor.submit(function, *arguments).result(timeout)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self._executor.shutdown()


def apart[T](function: Callable[..., T], *arguments: Any) -> T:
    helper = Helper()
    try:
        return helper.call(function, *arguments)
    finally:
        helper.stop()


def onnx_file(folder: Path, network: str, tiny: bool) -> Path:
    file, draft = folder / f"{network}.onnx", folder / f"{network}.draft.onnx"
    if file.exists():
        return file
    if network in TRIVIAL:
        import onnx

        onnx.save(
            onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {TRIVIAL[network]}'), draft
        )
    else:
        command = [sys.executable, "-m", "scripts.benchmark.networks", network, draft, *["--tiny"] * tiny]
        env = os.environ | {"OMP_NUM_THREADS": "4"}
        export = subprocess.run(
            command, cwd=REPOSITORY, env=env, capture_output=True, text=True, timeout=PATIENCE
        )
        if export.returncode:
            raise RuntimeError(f"cannot export {network}:\n{export.stderr[-2000:]}")
    return draft.replace(file)


def write_answers(model: Path, data: str, file: Path) -> None:
    import cv2
    import onnxruntime

    def one_by_one(name: str, rows: Any) -> list[Tensors]:
        return [{name: row[None]} for row in rows]

    if data in ("jpegs", "frames"):
        pictures = samples.jpegs() if data == "jpegs" else samples.photos(1920, 1080)
        pixels = [cv2.imdecode(p, cv2.IMREAD_COLOR) if data == "jpegs" else p for p in pictures]
        inputs, fed = one_by_one(workload.PICTURES, pictures), one_by_one("input", samples.to_input(pixels))
    elif data == "minilm":
        inputs = fed = samples.sentences()
    elif data == "double":
        inputs = fed = one_by_one("input", np.random.default_rng(0).normal(size=(61, 16)).astype(np.float32))
    else:
        inputs = fed = one_by_one("input", samples.images())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(model, options)
    workload.save(file, inputs, [session.run(None, sample)[0] for sample in fed])


def build_engine(settings: dict[str, Any]) -> EngineFile:
    """The very file that a pool with these settings loads."""
    from trtpool.backends.cuda import CudaDevice
    from trtpool.backends.driver import visible_gpus
    from trtpool.build.engines import engine_for

    with CudaDevice(0) as device, device.active():
        engine = engine_for(parse(ModelConfig, settings, REPOSITORY), visible_gpus()[0])
    return EngineFile(engine.plan, engine.runtime_cache)
