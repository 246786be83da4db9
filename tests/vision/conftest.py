import contextlib
import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.vision.kit import model
from trtpool.backends.base import DeviceTensor, run
from trtpool.backends.onnxruntime import OnnxEngine
from trtpool.config import ModelConfig, parse
from trtpool.spec import ModelSpec
from trtpool.vision.pictures import gather
from trtpool.vision.preprocess import preprocess
from trtpool.worker.stages import Stages


@pytest.fixture(scope="module")
def stream():
    """A CUDA stream, in a context that is current for the tests that follow in the module."""
    from trtpool.backends.cuda import CudaDevice, check, cu

    with CudaDevice(0) as gpu, gpu.active():
        yield int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param == "gpu" and bool(request.getfixturevalue("stream"))


@pytest.fixture
def prepare(gpu, request):
    """prepare(batch, recipe) gives the input tensor, the sizes and the faults, from either path."""

    def on_gpu(batch, recipe):
        from trtpool.backends.cuda import DeviceBuffer, address_of, check, cu
        from trtpool.vision.gpu import GpuPreprocessor

        stream, pictures, buffer = request.getfixturevalue("stream"), gather(batch), DeviceBuffer()
        result = np.empty(recipe.shape(len(pictures)), recipe.dtype)
        buffer.reserve(math.prod(result.shape) * result.itemsize)
        with contextlib.closing(GpuPreprocessor(recipe, stream)) as preprocessor:
            sizes, faults = preprocessor.fill(
                pictures, DeviceTensor(buffer.address, result.shape, recipe.dtype.name)
            )
            check(cu.cuStreamSynchronize(stream))
        check(cu.cuMemcpyDtoH(address_of(result), buffer.address, result.nbytes))
        return result, sizes, faults

    return on_gpu if gpu else lambda batch, recipe: preprocess(gather(batch), recipe)


@pytest.fixture
def stages_for(tmp_path, monkeypatch):
    """stages_for(ONNX text, gpu, **settings) gives warm Stages on a real engine that takes up to 4 rows."""
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def make(text, gpu=False, merge=True, **settings):
        onnx.save(model(text), tmp_path / "model.onnx")
        config = parse(ModelConfig, {"path": "model.onnx", "max_batch": 4, **settings}, tmp_path)
        engine = _tensorrt(config) if gpu else OnnxEngine(config.path, threads=1)
        spec = ModelSpec("net", engine.inputs, engine.outputs, merge=merge, split=merge, batch_sizes=(1, 4))
        lane = engine.open_lane()

        def run_tensors(jobs):
            for tensors in jobs:
                spec.check_shapes({name: array.shape for name, array in tensors.items()})
            return [run(lane, tensors) for tensors in jobs]

        stages = Stages(config, spec, lane, run_tensors, gpu)
        stages.warm()
        return stages

    return make


def _tensorrt(config):
    from trtpool.backends.driver import visible_gpus
    from trtpool.backends.tensorrt import TensorRTEngine
    from trtpool.build.engines import engine_for

    return TensorRTEngine(engine_for(config, visible_gpus()[0]).plan)
