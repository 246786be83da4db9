"""Pictures as cameras and editors save them, against Pillow, on the CPU and the GPU."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.vision.kit import assert_same, bgr, difference, photo, plain_recipe, saved, seen_by_pillow
from trtpool.vision.pictures import gather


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


@pytest.mark.parametrize("white", [15, 255, 1023, 4095, 65535])
def test_pgm_and_ppm_levels_are_relative_to_their_white(prepare, white):
    colour = np.asarray(photo(32, 24))
    files, expected = [], []
    for kind, pixels in {2: colour[..., :1], 3: colour, 5: colour[..., :1], 6: colour}.items():
        levels = np.rint(pixels * (white / 255)).astype(">u2" if white > 255 else "u1")
        body = levels.tobytes() if kind > 3 else " ".join(map(str, levels.flat)).encode() + b"\n"
        files.append(f"P{kind}\n# a camera\n32 24\n{white}\n".encode() + body)
        expected.append(np.broadcast_to(np.rint(levels * (255 / white)).astype(np.uint8), colour.shape))
    batch, _, faults = prepare(files, plain_recipe(32, 24))
    assert not faults
    for ours, theirs, data in zip(batch, expected, files, strict=True):
        assert_same(ours, theirs, data[:2])


def test_gather_takes_one_picture_or_many():
    frame = bgr(photo())
    assert [p.shape for p in gather(frame)] == [frame.shape]
    assert [p.shape for p in gather(np.stack([frame] * 3))] == [frame.shape] * 3
    assert [p.tobytes() for p in gather((b"ab", bytearray(b"c"), memoryview(b"d")))] == [b"ab", b"c", b"d"]
    assert [p.tobytes() for p in gather(np.array([__file__] * 2))] == [Path(__file__).read_bytes()] * 2
    assert gather([]) == []
