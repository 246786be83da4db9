"""What an `image:` section means for one model. The CPU and the GPU both work from this."""

from typing import NamedTuple

import numpy as np

from trtpool.config.vision import ImageConfig
from trtpool.errors import ConfigError, InputError
from trtpool.spec import Shape, TensorSpec
from trtpool.tensors import Array, dtype_of
from trtpool.vision.decode import Source, measure

MAX_SIDE = 65_535
MAX_CROP_ASPECT = 100


class Placement(NamedTuple):
    """Where pictures lie in the model's input. The first three fields have an (x, y) row per picture."""

    size: Array
    """The upright picture's own size."""
    resized: Array
    corner: Array
    """The resized picture's top left corner: negative when cropped, positive when letterboxed."""
    canvas: Array
    """The input's own (width, height)."""

    def to_picture(self, boxes: Array) -> Array:
        """Boxes (pictures, n, 4) as x0, y0, x1, y1, from the input's pixels to the pictures' own."""
        corner, zoom = (np.tile(pair, 2)[:, None] for pair in (self.corner, self.size / self.resized))
        return np.asarray((boxes - corner) * zoom, np.float32)

    def region(self) -> Array:
        """The box in each picture that the whole input covers. A letterbox reaches beyond the picture."""
        return self.to_picture(np.array([0, 0, *self.canvas]))[:, 0]


class Recipe:
    """Raises ConfigError if the section does not fit the input."""

    def __init__(self, config: ImageConfig, spec: TensorSpec) -> None:
        self.config, self.name, self.dtype = config, spec.name, dtype_of(spec.dtype)
        shape = spec.shape
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise ConfigError(
                "`image:` needs an input of (batch, channels, height, width) or (batch, height, width, "
                f"channels) with 1 or 3 channels, but {spec.name!r} is {spec.describe_shape()}"
            )
        self.planar = shape[1] in (1, 3)
        self.channels = shape[1 if self.planar else 3]
        self.height, self.width = config.size or (shape[2:] if self.planar else shape[1:3])
        if min(self.height, self.width) < 0:
            raise ConfigError(
                f"input {spec.name!r} takes pictures of many sizes; set image.size: [height, width]"
            )
        if not any(spec.fits(self.shape(1), profile, 1) for profile in range(len(spec.ranges) or 1)):
            raise ConfigError(f"image.size {config.size} does not fit {spec.name!r}: {spec.describe_shape()}")
        self.levels = self._levels()

    def shape(self, rows: int) -> Shape:
        size = self.height, self.width
        return (rows, self.channels, *size) if self.planar else (rows, *size, self.channels)

    def _levels(self) -> Array:
        """The input's value for each channel and 8-bit level, so that both paths normalise alike."""
        config = self.config
        for key, values in ("mean", config.mean), ("std", config.std):
            if len(values) not in (1, self.channels):
                raise ConfigError(f"image.{key} has {len(values)} values for {self.channels} channel(s)")
        levels = np.tile(np.arange(256.0), (self.channels, 1))
        if self.dtype.name.startswith(("float", "bfloat")):
            levels = (levels * config.scale - np.c_[list(config.mean)]) / np.c_[list(config.std)]
        elif self.dtype.kind not in "iu" or self.dtype == np.int8:
            raise ConfigError(f"`image:` cannot fill the {self.dtype} input {self.name!r}")
        elif any(config.mean) or set(config.std) != {1} or config.scale not in (1, ImageConfig().scale):
            raise ConfigError(
                f"the {self.dtype} input {self.name!r} takes plain pixels; remove mean, std and scale"
            )
        return levels.astype(self.dtype)

    def admit(self, picture: Array) -> Source:
        """Raises InputError for a picture that is past a limit, without decoding it."""
        source = measure(picture)
        width, height, limit = source.width, source.height, self.config.max_pixels
        if width * height > limit:
            raise InputError(f"it is {width}x{height}, over the limit of {limit:,} pixels (image.max_pixels)")
        if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
            raise InputError(f"it is {width}x{height}, but each side must be from 1 to {MAX_SIDE:,} pixels")
        if self.config.resize == "crop" and max(width / height, height / width) > MAX_CROP_ASPECT:
            raise InputError(
                f"it is {width}x{height}, too thin to crop (the limit is {MAX_CROP_ASPECT} to 1)"
            )
        return source

    def place(self, sizes: Array) -> Placement:
        """Rounds as torchvision does for a crop, and as Ultralytics does for a letterbox."""
        canvas = np.array([self.width, self.height])
        if self.config.resize == "stretch":
            return Placement(sizes, np.broadcast_to(canvas, sizes.shape), np.zeros_like(sizes), canvas)
        if self.config.resize == "letterbox":
            resized = np.rint(sizes * (canvas / sizes).min(axis=1, keepdims=True)).clip(1).astype(np.int64)
            return Placement(sizes, resized, (canvas - resized) // 2, canvas)
        # The margin forgives a rounded fraction: 0.9492 stands for 224/236, and must not give 235.
        least = (canvas / self.config.crop_fraction + 0.05).astype(np.int64)
        resized = np.maximum(least, least[::-1] * sizes // sizes[:, ::-1])
        return Placement(sizes, resized, -np.rint((resized - canvas) / 2).astype(np.int64), canvas)
