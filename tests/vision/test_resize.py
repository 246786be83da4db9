"""Resizing and normalising, against OpenCV, Pillow and torchvision."""

import cv2
import numpy as np
import pytest

from tests.vision.kit import bgr, difference, photo, plain_recipe, reference_resize, saved, seen_by_pillow
from trtpool.config.vision import ImageConfig
from trtpool.errors import ConfigError, InputError
from trtpool.spec import TensorSpec
from trtpool.vision.preprocess import preprocess_files
from trtpool.vision.recipe import Recipe

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZES = [(500, 375), (131, 333), (64, 64), (128, 128), (20, 31), (1, 1), (300, 5), (1920, 1080)]


@pytest.mark.parametrize("interpolation", ["linear", "antialias", "bicubic"])
@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_pictures_of_any_sizes_match_the_reference(prepare, resize, interpolation):
    images = [photo(*size, "astronaut") for size in SIZES]
    settings = {
        "resize": resize,
        "interpolation": interpolation,
        "crop_fraction": 0.875 if resize == "crop" else 1,
    }
    batch, sizes, _ = prepare([bgr(image) for image in images], plain_recipe(64, 64, **settings))
    assert [tuple(size) for size in sizes] == SIZES
    # Pillow clips bicubic's overshoot between its passes, and their order depends on its version.
    levels = 8 if interpolation == "bicubic" else 2
    for ours, image in zip(batch, images, strict=True):
        error = difference(ours, reference_resize(image, 64, 64, **settings))
        assert error.max() <= levels and error.mean() < 0.3, (image.size, error.max(), error.mean())


def test_antialias_and_crop_match_torchvision(prepare):
    from torchvision import transforms as t

    theirs = t.Compose([t.Resize(256), t.CenterCrop(224), t.ToTensor(), t.Normalize(MEAN, STD)])
    config = ImageConfig(mean=MEAN, std=STD, resize="crop", crop_fraction=0.875, interpolation="antialias")
    images = [photo(500, 375), photo(333, 501), photo(259, 256)]
    batch, _, _ = prepare(
        list(map(bgr, images)), Recipe(config, TensorSpec("x", "float32", (-1, 3, 224, 224)))
    )
    for ours, image in zip(batch, images, strict=True):
        assert difference(ours, theirs(image).numpy()).max() <= 1.01 / 255 / min(STD)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 2e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("planar", [True, False])
def test_layout_and_type_come_from_the_model(prepare, planar, dtype, tolerance):
    image = photo(40, 24)
    spec = TensorSpec("x", dtype, (-1, 3, 24, 40) if planar else (-1, 24, 40, 3))
    (ours,), _, _ = prepare(bgr(image), Recipe(ImageConfig(mean=MEAN, std=STD), spec))
    theirs = (np.asarray(image) / 255 - MEAN) / STD
    assert ours.dtype.name == dtype
    assert difference(ours, theirs.transpose(2, 0, 1) if planar else theirs).max() < tolerance


def test_a_caffe_recipe_and_a_grey_model(prepare):
    frame = bgr(photo(40, 24))
    caffe = ImageConfig(channels="bgr", scale=1, mean=(104, 117, 123), size=(24, 40))
    (ours,), _, _ = prepare(frame, Recipe(caffe, TensorSpec("x", "float32", (-1, -1, -1, 3))))
    assert (ours == frame - np.array([104, 117, 123])).all()
    (ours,), _, _ = prepare(frame, Recipe(ImageConfig(), TensorSpec("x", "float32", (1, 1, 24, 40))))
    assert difference(ours[0] * 255, cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)).max() < 1.01


def test_a_batch_too_large_for_one_group_keeps_its_order(prepare, monkeypatch):
    monkeypatch.setattr("trtpool.vision.gpu.GROUP_BYTES", 200_000)
    files = [saved(photo(100 + 30 * n, 90).rotate(40 * n), "PNG" if n % 3 == 0 else "JPEG") for n in range(9)]
    batch, sizes, faults = prepare([*files, b"junk"], plain_recipe(48, 48, interpolation="antialias"))
    assert list(faults) == [9] and sizes[:9, 0].tolist() == list(range(100, 370, 30))
    for ours, data in zip(batch, files, strict=False):
        assert (
            difference(ours, reference_resize(seen_by_pillow(data), 48, 48, "stretch", "antialias")).mean()
            < 1.5
        )


@pytest.mark.parametrize(
    ("settings", "dtype", "shape", "reason"),
    [
        ({}, "float32", (-1, 128), "needs an input of"),
        ({}, "float32", (-1, 4, 8, 8), "1 or 3 channels"),
        ({}, "float32", (-1, 3, -1, -1), "set image.size"),
        ({"size": (9, 9)}, "float32", (-1, 3, 8, 8), "does not fit"),
        ({"mean": MEAN}, "float32", (-1, 1, 8, 8), "3 values for 1 channel"),
        ({"std": 0.5}, "uint8", (-1, 3, 8, 8), "plain pixels"),
        ({}, "bool", (-1, 3, 8, 8), "cannot fill"),
    ],
)
def test_settings_that_do_not_fit_the_model(settings, dtype, shape, reason):
    with pytest.raises(ConfigError, match=reason):
        Recipe(ImageConfig(**settings), TensorSpec("x", dtype, shape))


def test_calibration_files(tmp_path):
    good, bad, spec = tmp_path / "a.png", tmp_path / "b.png", TensorSpec("x", "float32", (1, 24, 40, 3))
    photo(40, 24).save(good)
    bad.write_text("no picture")
    assert np.allclose(
        preprocess_files([good, good], ImageConfig(), spec), [np.asarray(photo(40, 24)) / 255] * 2
    )
    with pytest.raises(InputError, match=r"b\.png"):
        preprocess_files([good, bad], ImageConfig(), spec)
