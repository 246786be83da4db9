"""Encoded pictures to upright 8-bit pixels on the CPU. Measuring comes first, so limits can be checked."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from trtpool.errors import InputError
from trtpool.linux import usable_cores
from trtpool.tensors import Array
from trtpool.vision import jpeg
from trtpool.vision.pictures import as_picture

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")

TURNS = {
    1: (False, 1, 1),
    2: (False, -1, 1),
    3: (False, -1, -1),
    4: (False, 1, -1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}
"""For each EXIF orientation: whether to transpose, and then the direction of x and of y."""


class Source(NamedTuple):
    """A picture whose size is known, though it may not be decoded yet."""

    data: Array | bytes
    width: int
    height: int
    header: jpeg.Header | None = None


def measure(picture: Array) -> Source:
    """Takes a picture from `gather`."""
    if picture.ndim == 1:
        data = picture.tobytes()  # a client could change shared memory between this check and the decoding
        if not data.startswith(jpeg.MAGIC):
            return Source(data, *_open(data).size)
        header = jpeg.read_header(data)
        return Source(data, header.width, header.height, header)
    pixels = as_picture(picture)
    return Source(pixels, pixels.shape[1], pixels.shape[0])


def decode(source: Source) -> Array:
    """Upright (height, width, channels) pixels: grey, BGR or BGRA."""
    if not isinstance(source.data, bytes):
        return source.data
    if source.header:
        pixels = _opencv(source.data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        transpose, x, y = TURNS[source.header.orientation]
        pixels = cv2.transpose(pixels) if transpose else pixels
        pixels = cv2.flip(pixels, 1) if x < 0 else pixels
        pixels = cv2.flip(pixels, 0) if y < 0 else pixels
    else:
        image = _open(source.data)
        # OpenCV ignores an AVIF's orientation, and darkens what is transparent in a GIF or TIFF.
        by_pillow = image.format in ("AVIF", "GIF") or (image.format, image.mode) == ("TIFF", "RGBA")
        if by_pillow:
            pixels = _pillow(image)
        elif white := _unscaled_white(image):
            levels = _opencv(source.data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
            pixels = cv2.convertScaleAbs(levels, alpha=255 / white)
        else:
            pixels = _opencv(source.data, cv2.IMREAD_COLOR)
    if sorted(pixels.shape[:2]) != sorted((source.height, source.width)):
        raise InputError("it is damaged: its header and its pixels disagree about its size")
    return pixels


def as_bgr(pixels: Array) -> Array:
    """Three contiguous channels. Transparency is dropped, as Pillow and OpenCV drop it."""
    if pixels.shape[2] == 3:
        return np.ascontiguousarray(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR if pixels.shape[2] == 1 else cv2.COLOR_BGRA2BGR)


@cache
def threads() -> ThreadPoolExecutor:
    """Shared by the whole process. OpenCV and Pillow release the GIL while they work."""
    return ThreadPoolExecutor(min(16, usable_cores()), "pictures")


def _unscaled_white(image: ImageFile.ImageFile) -> int:
    """A PGM or PPM names its level of white, such as 1023. OpenCV heeds that only in 8-bit text files."""
    match image.tile:
        case [("ppm", _, _, (*_, int(white)))]:
            return white
        case [("ppm_plain", _, _, (*_, int(white)))] if white > 255:
            return white
    return 0


def _open(data: bytes) -> ImageFile.ImageFile:
    """Reads only the header."""
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise InputError(f"it has too many pixels: {error}") from None
    except Exception:  # Pillow's parsers raise many kinds of error on damaged headers
        raise InputError(f"it is damaged, or in none of the formats {', '.join(FORMATS)}") from None


def _pillow(image: Image.Image) -> Array:
    try:
        return cv2.cvtColor(np.asarray(ImageOps.exif_transpose(image).convert("RGB")), cv2.COLOR_RGB2BGR)
    except Exception as error:
        raise InputError(f"it cannot be decoded: {error}") from None


def _opencv(data: bytes, flags: int) -> Array:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError("it cannot be decoded: the file is damaged, or a variant that OpenCV does not read")
    return pixels
