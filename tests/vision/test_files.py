"""Pictures as cameras and editors save them, against Pillow, on the CPU and the GPU."""

import random
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.vision.kit import bgr, difference, photo, plain_recipe, saved, seen_by_pillow
from trtpool.errors import InputError
from trtpool.vision.pictures import gather


def assert_same(ours, theirs, name=""):
    """JPEG decoders round and interpolate colour differently; a wrong turn or order is far outside this."""
    error = difference(ours, theirs)
    assert error.mean() < 1.5 and np.percentile(error, 99) <= 6, (name, error.mean(), error.max())


def translucent():
    image = photo().copy()
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_common_form_looks_as_it_does_in_pillow(prepare):
    image, jpeg = photo(), saved(photo())
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + saved(photo(16, 16))
    jpegs = {
        "4:2:0": jpeg,
        "4:2:2": saved(image, subsampling=1),
        "4:4:4": saved(image, subsampling=0),
        "4:1:1": cv2.imencode(".jpg", bgr(image), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x411111])[1].tobytes(),
        "progressive": saved(image, progressive=True),
        "optimised": saved(image, optimize=True),
        "restart markers": saved(image, restart_marker_rows=1),
        "grey": saved(image.convert("L")),
        "CMYK": saved(image.convert("CMYK")),
        "RGB": saved(image, keep_rgb=True),
        "ICC profile": saved(image, icc_profile=profile),
        "thumbnail": saved(image, exif=thumbnail),
        "damaged EXIF": saved(image, exif=b"Exif\0\0MM\0*\0\0\0\x08\0\0"),
        "motion photo": jpeg + b"\0\0\0\x18ftypmp42" + bytes(range(256)),
        "padded markers": jpeg[:2] + b"\xff\xff" + jpeg[2:],
        "stereo pair": saved(image, "MPO", save_all=True, append_images=[image.rotate(180)]),
    }
    lossless = {
        **{kind: saved(image, kind) for kind in ("PNG", "BMP", "TIFF", "PPM", "GIF", "WEBP", "JPEG2000")},
        **{f"{mode} PNG": saved(image.convert(mode), "PNG") for mode in ("1", "L", "LA", "P")},
        **{f"translucent {kind}": saved(translucent(), kind) for kind in ("PNG", "WEBP", "TIFF")},
        "AVIF": saved(image, "AVIF"),
        "LZW TIFF": saved(image, "TIFF", compression="tiff_lzw"),
        "CMYK TIFF": saved(image.convert("CMYK"), "TIFF"),
        "two-page TIFF": saved(image, "TIFF", save_all=True, append_images=[image.rotate(180)]),
        "animated GIF": saved(image, "GIF", save_all=True, append_images=[image.rotate(180)]),
        "animated PNG": saved(image, "PNG", save_all=True, append_images=[image.rotate(180)]),
        "animated WebP": saved(image, "WEBP", save_all=True, append_images=[image.rotate(180)]),
        "transparent GIF": saved(
            image.convert("P"), "GIF", transparency=int(np.asarray(image.convert("P"))[0, 0])
        ),
    }
    files = jpegs | lossless
    batch, _, faults = prepare(list(files.values()), plain_recipe(*image.size))
    assert not faults, {list(files)[row]: fault for row, fault in faults.items()}
    for ours, (name, data) in zip(batch, files.items(), strict=True):
        assert_same(ours, seen_by_pillow(data), name)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_all_eight_orientations(prepare, kind):
    files = [saved(photo(201, 135), kind, orientation) for orientation in range(1, 9)]
    batch, sizes, faults = prepare(files, plain_recipe(96, 96))
    assert not faults
    for orientation, (ours, size, data) in enumerate(zip(batch, sizes, files, strict=True), 1):
        upright = seen_by_pillow(data)
        assert tuple(size) == upright.size
        assert_same(ours, cv2.resize(np.asarray(upright), (96, 96)), orientation)


def test_a_100x40_jpeg_with_orientation_6_is_40_wide_from_bytes_or_a_path(prepare, tmp_path):
    data, path = saved(photo(100, 40), orientation=6), tmp_path / "фото 1.JPG"
    path.write_bytes(data)
    batch, sizes, _ = prepare([data, path, str(path)], plain_recipe(40, 100))
    assert sizes.tolist() == [[40, 100]] * 3
    for ours in batch:
        assert_same(ours, seen_by_pillow(data))


def test_arrays_and_deep_files_equal_the_same_picture_in_8_bit_colour(prepare):
    colour, grey = bgr(photo()), np.asarray(photo().convert("L"))
    deep = [
        cv2.imencode(kind, a.astype(np.uint16) * 257)[1] for a in (colour, grey) for kind in (".png", ".tif")
    ]
    strided = [np.asarray(photo())[..., ::-1], np.asfortranarray(colour), colour.repeat(2, 1)[:, ::2]]
    in_colour = [colour, np.dstack([colour, grey]), *deep[:2], *strided]
    in_grey = [np.dstack([grey] * 3), grey, grey[..., None], *deep[2:]]
    for forms in in_colour, in_grey:
        batch, _, faults = prepare(forms, plain_recipe(64, 48))
        assert not faults
        assert [difference(ours, batch[0]).max() for ours in batch] == [0] * len(forms)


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


def test_gather_takes_one_picture_or_many():
    frame = bgr(photo())
    assert [p.shape for p in gather(frame)] == [frame.shape]
    assert [p.shape for p in gather(np.stack([frame] * 3))] == [frame.shape] * 3
    assert [p.tobytes() for p in gather((b"ab", bytearray(b"c"), memoryview(b"d")))] == [b"ab", b"c", b"d"]
    assert gather([]) == []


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
