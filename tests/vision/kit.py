"""Photos, the files that cameras and editors make of them, and references that share no code with trtpool."""

import io
from functools import cache

import cv2
import numpy as np
import skimage.data
from onnx import parser
from PIL import Image, ImageOps

from trtpool.config.vision import ImageConfig
from trtpool.spec import TensorSpec
from trtpool.vision.recipe import Recipe


@cache
def photo(width=200, height=136, name="chelsea"):
    return Image.fromarray(getattr(skimage.data, name)()).resize((width, height))


def bgr(image):
    return np.asarray(image)[..., ::-1].copy()


def saved(image, kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def seen_by_pillow(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def plain_recipe(width, height, **settings):
    """One whose output is the resized picture itself, in RGB."""
    return Recipe(ImageConfig(**settings), TensorSpec("x", "uint8", (-1, height, width, 3)))


def reference_resize(image, width, height, resize, interpolation, crop_fraction=1.0):
    if interpolation == "linear":
        scale = lambda w, h: cv2.resize(np.asarray(image), (w, h))  # noqa: E731
    else:
        method = Image.Resampling.BICUBIC if interpolation == "bicubic" else Image.Resampling.BILINEAR
        scale = lambda w, h: np.asarray(image.resize((w, h), method))  # noqa: E731
    if resize == "stretch":
        return scale(width, height)
    if resize == "crop":
        short = int(width / crop_fraction)
        w, h = (short * side // min(image.size) for side in image.size)
        left, top = round((w - width) / 2), round((h - height) / 2)
        return scale(w, h)[top : top + height, left : left + width]
    ratio = min(width / image.width, height / image.height)
    w, h = (max(1, round(side * ratio)) for side in image.size)
    left, top = (width - w) // 2, (height - h) // 2
    padding = (top, height - h - top), (left, width - w - left), (0, 0)
    return np.pad(scale(w, h), padding, constant_values=114)


def difference(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(float) - np.asarray(theirs))


def assert_same(ours, theirs, name=""):
    """JPEG decoders round and interpolate colour differently; a wrong turn or order is far outside this."""
    error = difference(ours, theirs)
    assert error.mean() < 1.5 and np.percentile(error, 99) <= 6, (name, error.mean(), error.max())


def model(text):
    return parser.parse_model('<ir_version: 9, opset_import: ["" : 17]>' + text)


COLOURS = """colours (float[N, 3, 32, 32] x) => (float[N, 3] logits) {
    mean = ReduceMean<axes = [2, 3], keepdims = 0>(x)
    ten = Constant<value = float {10}>()
    logits = Mul(mean, ten)
}"""
"""Classifies a picture as red, green or blue."""

PIXELS = "pixels (float[N, 3, 32, 32] x) => (float[N, 3, 32, 32] logits) { logits = Relu(x) }"
"""Segments a picture into red, green and blue."""


def solid(colour, width=80, height=64):
    return bgr(Image.new("RGB", (width, height), colour))
