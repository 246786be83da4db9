"""Pictures to a model's input, on the CPU."""

from collections.abc import Sequence
from os import PathLike

import cv2
import numpy as np
from PIL import Image

from trtpool.config.vision import ImageConfig
from trtpool.errors import InputError
from trtpool.spec import TensorSpec
from trtpool.tensors import Array
from trtpool.vision.decode import as_bgr, decode, threads
from trtpool.vision.pictures import gather
from trtpool.vision.recipe import Recipe

Faults = dict[int, str]
"""What is wrong with each unusable picture, by its position."""

_PILLOW_FILTERS = {"antialias": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def preprocess(pictures: Sequence[Array], recipe: Recipe) -> tuple[Array, Array, Faults]:
    """The input tensor, each picture's upright (width, height), and the faults."""
    batch = np.zeros(recipe.shape(len(pictures)), recipe.dtype)
    sizes = np.ones((len(pictures), 2), np.int64)
    faults: Faults = {}

    def fill(row: int) -> None:
        try:
            pixels = decode(recipe.admit(pictures[row]))
        except InputError as error:
            faults[row] = str(error)
        else:
            sizes[row] = pixels.shape[1::-1]
            _normalise(_resize(as_bgr(pixels), recipe), recipe, batch[row])

    list((threads().map if len(pictures) > 1 else map)(fill, range(len(pictures))))
    return batch, sizes, faults


def preprocess_files(paths: Sequence[str | PathLike[str]], config: ImageConfig, spec: TensorSpec) -> Array:
    """The files as one batch for the input `spec`. Raises InputError naming a file that is no picture."""
    batch, _, faults = preprocess(gather(list(paths)), Recipe(config, spec))
    if faults:
        raise InputError(f"{paths[min(faults)]}: {faults[min(faults)]}")
    return batch


def _resize(pixels: Array, recipe: Recipe) -> Array:
    placement = recipe.place(np.array([pixels.shape[1::-1]]))
    (width, height), (left, top) = placement.resized[0].tolist(), placement.corner[0].tolist()
    if recipe.config.interpolation == "linear":
        resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    else:  # OpenCV has no filter that matches torchvision's
        method = _PILLOW_FILTERS[recipe.config.interpolation]
        resized = np.asarray(Image.fromarray(pixels).resize((width, height), method))
    if recipe.config.resize != "letterbox":
        return resized[-top : recipe.height - top, -left : recipe.width - left]
    canvas = np.full((recipe.height, recipe.width, 3), recipe.config.fill, np.uint8)
    canvas[top : top + height, left : left + width] = resized
    return canvas


def _normalise(bgr: Array, recipe: Recipe, row: Array) -> None:
    if recipe.channels == 1:
        planes = [cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)]
    else:
        planes = list(cv2.split(bgr))[:: -1 if recipe.config.channels == "rgb" else 1]
    for channel, (plane, levels) in enumerate(zip(planes, recipe.levels, strict=True)):
        levels.take(plane, out=row[channel] if recipe.planar else row[..., channel], mode="clip")
