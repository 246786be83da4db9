"""The `image:` and `postprocess:` sections of a model."""

from trtpool.config.base import Section


class ImageConfig(Section):
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class PostprocessConfig(Section):
    pass
