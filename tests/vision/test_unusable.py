"""Damaged, oversized and mistaken pictures are refused by name, and harm no others."""

import random
import struct
import zlib

import numpy as np
import pytest

from tests.vision.kit import assert_same, photo, plain_recipe, saved, seen_by_pillow
from trtpool.errors import InputError
from trtpool.vision.pictures import gather


def claiming(width, height):
    """A tiny JPEG and a tiny PNG whose headers promise that many pixels."""
    jpeg, png = bytearray(saved(photo())), bytearray(saved(photo(), "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, height, width)
    struct.pack_into(">II", png, 16, width, height)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    return jpeg, png


def test_bad_files_are_named_and_their_neighbours_are_untouched(prepare):
    good, png = saved(photo()), saved(photo(), "PNG")
    bad = [
        (b"<html>404</html>", "none of the formats"),
        (good[: len(good) // 2], "cut short"),
        (good[:30], "cut short"),
        (png[: len(png) // 2], "cannot be decoded"),
        *((data, "9000x9000, over the limit of 64,000,000") for data in claiming(9000, 9000)),
        *((data, "pixels") for data in claiming(60_000, 60_000)),
        (claiming(0, 10)[0], "each side"),
        (np.zeros((1, 300, 3), np.uint8), "too thin"),
    ]
    recipe = plain_recipe(64, 64, resize="crop")
    batch, _, faults = prepare([good, *(data for data, _ in bad), good], recipe)
    assert sorted(faults) == list(range(1, len(bad) + 1))
    for row, (_, reason) in enumerate(bad, 1):
        assert reason in faults[row]
    alone = prepare([good], recipe)[0][0]
    assert (batch[0] == alone).all() and (batch[-1] == alone).all()


def test_randomly_damaged_files_never_harm_the_good_one(prepare):
    dice, good, files = random.Random(5), saved(photo(), orientation=3), []
    for original in [good] * 60 + [saved(photo(), kind) for kind in ("PNG", "TIFF", "WEBP", "BMP")] * 10:
        data = bytearray(original)
        for _ in range(3):
            data[dice.randrange(2, 900)] = dice.randrange(256)
        files.append(data)
    batch, _, faults = prepare([*files, good], plain_recipe(*photo().size, max_pixels=1_000_000))
    assert faults and len(files) not in faults
    assert_same(batch[-1], seen_by_pillow(good))


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ("missing.jpg", "cannot read 'missing.jpg': No such file"),
        (".", "Is a directory"),
        (b"", "empty"),
        (None, "got NoneType"),
        (np.zeros((8, 8, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"got \(3, 8, 8\)"),
    ],
)
def test_gather_names_the_bad_item(item, reason):
    with pytest.raises(InputError, match=f"picture 1: .*{reason}"):
        gather([b"fine", item])
