"""The CUDA kernels: compiled by NVRTC anywhere, run as plain C++ anywhere, and run on a GPU."""

import contextlib
import ctypes
import shutil
import subprocess
from importlib.resources import files

import numpy as np
import pytest

from tests.vision.kit import bgr, difference, photo, plain_recipe, reference_resize, saved, seen_by_pillow
from trtpool.backends.base import DeviceTensor
from trtpool.backends.cuda import DeviceBuffer, address_of, check, cu
from trtpool.errors import DeviceError
from trtpool.vision import nvjpeg
from trtpool.vision.gpu import GpuBestClass, resize_macros
from trtpool.vision.kernel import compile_kernel
from trtpool.vision.postprocess import BestClass

AS_CPP = """
#include <algorithm>
#include <math.h>
#define __device__
#define __global__
using std::max; using std::min;
struct { int x, y; } blockIdx, blockDim, threadIdx;
%s
extern "C" void launch(const Picture* picture, const WORD* levels, WORD* row) {
    for (threadIdx.x = 0; threadIdx.x < WIDTH * HEIGHT; threadIdx.x++) resize(picture, levels, row);
}
"""


def test_nvrtc_compiles_both_kernels_and_reports_mistakes():
    assert compile_kernel("resize", "sm_90", **resize_macros(plain_recipe(8, 8))).startswith(b"\x7fELF")
    assert compile_kernel("best_class", "sm_75", HALF=1, LEAD=4, INDEX="unsigned char").startswith(b"\x7fELF")
    with pytest.raises(DeviceError, match="WORD"):
        compile_kernel("resize", "sm_90")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("resize", "interpolation"), [("stretch", "linear"), ("letterbox", "antialias"), ("crop", "bicubic")]
)
def test_the_resize_kernels_arithmetic_without_a_gpu(tmp_path, resize, interpolation):
    recipe = plain_recipe(64, 64, resize=resize, interpolation=interpolation)
    macros = [f"-D{key}={value}" for key, value in resize_macros(recipe).items()]
    source = AS_CPP % files("trtpool.vision").joinpath("resize.cu").read_text()
    command = ["g++", "-shared", "-fPIC", *macros, "-xc++", "-", "-o", tmp_path / "resize.so"]
    subprocess.run(command, input=source, text=True, check=True)
    for size in (500, 375), (23, 41), (1, 1):
        pixels, ours = bgr(photo(*size)), np.empty((64, 64, 3), np.uint8)
        _, (resized,), (corner,), _ = recipe.place(np.array([size]))
        picture = np.array([address_of(pixels), *size, 3, 3 * size[0], 1, *resized, *corner])
        ctypes.CDLL(tmp_path / "resize.so").launch(picture.ctypes, recipe.levels.ctypes, ours.ctypes)
        assert difference(ours, reference_resize(photo(*size), 64, 64, resize, interpolation)).max() <= 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis", "lead", "dtype", "index"),
    [
        ((2, 2, 584, 565), 1, 0, "float32", "uint8"),
        ((3, 9, 7, 300), 3, 0, "float16", "int32"),
        ((2, 84, 333), 1, 4, "float16", "int32"),
        ((2, 333, 85), 2, 5, "float32", "int32"),
    ],
)
def test_best_class_equals_numpy(stream, shape, axis, lead, dtype, index):
    scores, buffer = np.random.default_rng(0).normal(size=shape).astype(dtype), DeviceBuffer()
    buffer.reserve(scores.nbytes)
    check(cu.cuMemcpyHtoDAsync(buffer.address, address_of(scores), scores.nbytes, stream))
    step = BestClass(axis, lead, np.dtype(index))
    ours = GpuBestClass(step, dtype, stream)(DeviceTensor(buffer.address, shape, dtype))
    check(cu.cuStreamSynchronize(stream))
    np.testing.assert_array_equal(ours["best"], scores.take(range(lead, shape[axis]), axis).argmax(axis))
    np.testing.assert_array_equal(ours["kept"], step(scores)["kept"], strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("backends", [(nvjpeg.HARDWARE, nvjpeg.CUDA), (nvjpeg.CUDA,)])
def test_nvjpeg_itself_takes_every_kind_it_is_offered(stream, backends):
    """Elsewhere a refusal would pass unseen, because OpenCV then decodes the batch."""
    library = nvjpeg.library() or pytest.skip("nvJPEG is not installed")
    images = [photo(500, 375), photo(64, 64), photo(333, 77), photo(4001, 3001)]
    jpegs = [saved(image, subsampling=kind) for image in images for kind in (0, 1, 2)]
    jpegs.append(saved(photo().convert("L")))
    theirs = [bgr(seen_by_pillow(data)) for data in jpegs]
    buffers = [DeviceBuffer() for _ in jpegs]
    for buffer, pixels in zip(buffers, theirs, strict=True):
        buffer.reserve(pixels.nbytes)
    targets = [(buffer.address, pixels.strides[0]) for buffer, pixels in zip(buffers, theirs, strict=True)]
    with contextlib.closing(nvjpeg.JpegDecoder(library, backends)) as decoder:
        for count in 1, len(jpegs):
            assert decoder.decode(jpegs[:count], targets[:count], stream)
            check(cu.cuStreamSynchronize(stream))
    errors = []
    for buffer, pixels in zip(buffers, theirs, strict=True):
        ours = np.empty_like(pixels)
        check(cu.cuMemcpyDtoH(address_of(ours), buffer.address, ours.nbytes))
        errors.append(difference(ours, pixels).mean())
    assert max(errors) < 1.5, errors
