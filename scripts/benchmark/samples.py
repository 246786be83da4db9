"""The inputs that every system is given: a few that differ enough for a mix-up to show."""

import numpy as np

from trtpool.tensors import Array, Tensors

COUNT = 16
OUTPUT = "output"
VOCABULARY = 30522
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHORTEST, LONGEST, SENTENCES = 8, 256, 63


def photos(width: int, height: int) -> Array:
    """Four real photos in four colourings, as OpenCV holds them."""
    import cv2
    from skimage import data

    originals = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    sized = [cv2.resize(photo, (width, height), interpolation=cv2.INTER_AREA) for photo in originals]
    return np.stack([p for rgb in sized for p in (rgb[..., ::-1], rgb, 255 - rgb, rgb[::-1, :, [1, 2, 0]])])


def to_input(pictures: list[Array]) -> Array:
    """The usual preprocessing, written out so that it can check everybody else's."""
    import cv2

    rgb = np.stack([cv2.resize(picture, (224, 224))[..., ::-1] for picture in pictures])
    return np.ascontiguousarray(((rgb / 255 - MEAN) / STD).transpose(0, 3, 1, 2), np.float32)


def images() -> Array:
    return to_input(list(photos(500, 375)))


def jpegs() -> Array:
    """One file to a row. Zeros after a file's end, which decoders ignore, make the rows equally long."""
    import cv2

    files = [
        cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].ravel() for photo in photos(500, 375)
    ]
    return np.stack([np.pad(file, (0, max(map(len, files)) - len(file))) for file in files])


def sentences() -> list[Tensors]:
    """Lengths spread evenly from SHORTEST to LONGEST, shuffled."""
    random = np.random.default_rng(0)
    lengths = random.permutation(np.linspace(SHORTEST, LONGEST, SENTENCES).astype(int))
    ids = [random.integers(1, VOCABULARY, (1, length)) for length in lengths]
    return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in ids]
