"""Time each stage of the GPU's picture path on its own, without a pool.

python scripts/time_pictures.py [--model resnet50.onnx]
"""

import io
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import skimage.data
from PIL import Image

from trtpool.backends.base import DeviceTensor
from trtpool.backends.cuda import CudaDevice, DeviceBuffer, PinnedBuffer, check, cu
from trtpool.config import ModelConfig
from trtpool.config.vision import ImageConfig, PostprocessConfig
from trtpool.spec import ModelSpec, TensorSpec
from trtpool.vision import nvjpeg
from trtpool.vision.gpu import GpuBestClass, GpuPreprocessor
from trtpool.vision.pictures import gather
from trtpool.vision.postprocess import BestClass, Classify
from trtpool.vision.recipe import Recipe
from trtpool.worker.stages import Job, Stages

BATCH = 64
INPUT = TensorSpec("input", "float32", (-1, 3, 224, 224))


def photos(width, height, count=BATCH):
    names = "chelsea", "coffee", "astronaut", "rocket"
    return [Image.fromarray(getattr(skimage.data, n)()).resize((width, height)) for n in names] * (count // 4)


def as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def pinned_frames(width, height, count):
    """As frames reach a worker: in page-locked memory."""
    buffer = PinnedBuffer()
    buffer.reserve(count * height * width * 3)
    frames = np.ndarray((count, height, width, 3), np.uint8, buffer.array)
    frames[:] = photos(width, height, count)
    return list(frames)


def device_tensor(shape, dtype="float32"):
    buffer = DeviceBuffer()
    buffer.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
    return DeviceTensor(buffer.address, shape, dtype)


# Each of these makes one lane's step: a function that queues a batch and returns its size.


def nvjpeg_alone(stream, jpegs, **settings):
    decoder = nvjpeg.JpegDecoder(nvjpeg.library(), **settings)
    CudaDevice.current.before_detach(decoder.close)
    targets = [(device_tensor((375, 500, 3), "uint8").address, 1500) for _ in jpegs]
    return lambda: len(jpegs) * decoder.decode(jpegs, targets, stream)


def nvimagecodec_alone(stream, jpegs):
    from nvidia import nvimgcodec

    decoder = nvimgcodec.Decoder(max_num_cpu_threads=4)
    return lambda: len([image.__cuda_array_interface__ for image in decoder.decode(jpegs)])


def to_input(stream, pictures, opencv=False, **settings):
    recipe = Recipe(ImageConfig(**settings), INPUT)
    preprocessor, batch = GpuPreprocessor(recipe, stream), device_tensor(recipe.shape(len(pictures)))
    CudaDevice.current.before_detach(preprocessor.close)
    if opencv:
        preprocessor.close()
    return lambda: len(preprocessor.fill(pictures, batch)[0])


def masks(stream):
    logits = device_tensor((8, 21, 512, 512))
    step = GpuBestClass(BestClass(1, 0, np.dtype(np.uint8)), "float32", stream)
    return lambda: len(step(logits)["best"])


def top_5(stream):
    task = Classify(PostprocessConfig(task="classify"), [TensorSpec("y", "float32", (-1, 1000))])
    logits = np.random.default_rng(0).random((BATCH, 1000), np.float32)
    return lambda: len(task({"y": logits}, None)["classes"])


def to_labels(stream, config, engine, pictures):
    spec = ModelSpec("net", engine.inputs, engine.outputs, merge=True, batch_sizes=(len(pictures),))
    lane = engine.open_lane()
    lane.prepare({engine.inputs[0].name: (len(pictures), *engine.inputs[0].shape[1:])})
    lane.execute(keep=True)
    lane.wait()
    stages = Stages(config, spec, lane, run_tensors=None, gpu=True)
    return lambda: len(stages.run([Job(pictures)])[0]["classes"])


def rate(device, make_step, lanes, seconds):
    def loop(stream, step, seconds):
        pictures, started = 0, time.perf_counter()
        with device.active():
            while True:
                pictures += step()
                check(cu.cuStreamSynchronize(stream))
                if (elapsed := time.perf_counter() - started) >= seconds:
                    return pictures / elapsed

    streams = [int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))) for _ in range(lanes)]
    steps = [make_step(stream) for stream in streams]
    with ThreadPoolExecutor(lanes) as threads:
        list(threads.map(partial(loop, seconds=0), streams, steps))
        return sum(threads.map(partial(loop, seconds=seconds), streams, steps))


@click.command(help=__doc__)
@click.option("--model", type=click.Path(exists=True, path_type=Path), help="Also time JPEGs to its labels.")
@click.option("--seconds", default=0.3, help="For each figure.")
@click.option("--only", default="", help="Time only the rows that contain this text.")
def main(model, seconds, only):
    jpegs = [as_jpeg(image) for image in photos(500, 375)]
    with CudaDevice(0) as device, device.active():
        print(
            f"{device.name}; {nvjpeg.library()}; 500x375 JPEGs of {np.mean(list(map(len, jpegs))):,.0f} bytes"
        )
        files, frames = gather(jpegs), pinned_frames(1920, 1080, 32)
        rows = {
            "nvJPEG": partial(nvjpeg_alone, jpegs=jpegs),
            "nvJPEG, batches of 8": partial(nvjpeg_alone, jpegs=jpegs[:8]),
            "nvJPEG, one picture": partial(nvjpeg_alone, jpegs=jpegs[:1]),
            "nvJPEG, blocky chroma": partial(nvjpeg_alone, jpegs=jpegs, flags=0),
            "nvJPEG, no hardware decoder": partial(nvjpeg_alone, jpegs=jpegs, backends=[nvjpeg.CUDA]),
            "JPEG to input": partial(to_input, pictures=files),
            "JPEG to input, bicubic crop": partial(
                to_input, pictures=files, resize="crop", interpolation="bicubic"
            ),
            "JPEG to input, OpenCV decoding": partial(to_input, pictures=files, opencv=True),
            "1080p frame to input": partial(to_input, pictures=frames),
            "1080p frame to input, antialias": partial(to_input, pictures=frames, interpolation="antialias"),
            "21x512x512 logits to mask": masks,
            "1000 logits to top 5": top_5,
        }
        if model:
            from trtpool.backends.driver import visible_gpus
            from trtpool.backends.tensorrt import TensorRTEngine
            from trtpool.build.engines import engine_for

            config = ModelConfig(path=model, precision="fp16", image={}, postprocess={"task": "classify"})
            cached = engine_for(config, visible_gpus()[0])
            whole = partial(
                to_labels, config=config, engine=TensorRTEngine(cached.plan, cached.runtime_cache)
            )
            rows["JPEG to labels"] = partial(whole, pictures=files)
            rows["1080p frame to labels"] = partial(whole, pictures=frames)
        rows["nvImageCodec, for comparison"] = partial(nvimagecodec_alone, jpegs=jpegs)

        print(f"{'Pictures a second':36}{'1 lane':>10}{'4 lanes':>10}")
        for name in [name for name in rows if only in name]:
            try:
                figures = "".join(f"{rate(device, rows[name], lanes, seconds):10,.0f}" for lanes in (1, 4))
            except Exception as error:  # an optional library is missing, or this GPU lacks the feature
                figures = f"{type(error).__name__}: {error}"
            print(f"{name:36}{figures}", flush=True)


if __name__ == "__main__":
    main()
