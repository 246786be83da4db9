import io

import numpy as np
import pytest
from PIL import Image

from trtpool.bench.inputs import from_file, made_up, rows_of
from trtpool.errors import InputError
from trtpool.spec import PICTURES, ModelSpec, TensorSpec

RNG = np.random.default_rng(0)
RANGE = (((1, 1), (64, 100)),)
TEXT = ModelSpec(
    "text",
    tuple(TensorSpec(name, "int64", (-1, -1), ("batch", "length"), RANGE) for name in ("ids", "mask")),
    (),
    merge=True,
    batch_sizes=(64,),
)
PHOTOS = ModelSpec("photos", (TensorSpec("x", PICTURES, (-1,)),), ())


def shapes_of(batch):
    return {name: array.shape for name, array in batch.items()}


def test_open_dimensions_stay_within_the_range():
    assert shapes_of(made_up(TEXT, 3, {}, RNG)) == {"ids": (3, 100), "mask": (3, 100)}


def test_one_shape_settles_the_inputs_that_share_its_dimensions():
    assert shapes_of(made_up(TEXT, 1, {"mask": [2, 7]}, RNG)) == {"ids": (2, 7), "mask": (2, 7)}


@pytest.mark.parametrize(("merge", "rows"), [(True, 3), (False, 8)])
def test_a_fixed_batch_bends_only_if_the_pool_can_pad_it(merge, rows):
    spec = ModelSpec("fixed", (TensorSpec("x", "float16", (8, 2)),), (), merge=merge)
    batch = made_up(spec, 3, {}, RNG)
    assert (batch["x"].dtype, rows_of(batch)) == (np.float16, rows)


@pytest.mark.parametrize(
    ("spec", "shapes", "words"),
    [
        (TEXT, {"idz": [1, 2]}, "no input 'idz'"),
        (TEXT, {"ids": [1, 101]}, r"1\.\.100"),
        (TEXT, {"ids": [10**9, 100]}, "GiB"),
        (PHOTOS, {"x": [1]}, "takes pictures"),
        (ModelSpec("hooked", (), ()), {}, "--input"),
    ],
)
def test_refusals(spec, shapes, words):
    with pytest.raises(InputError, match=words):
        made_up(spec, 1, shapes, RNG)


def test_a_made_up_picture_is_a_jpeg_of_a_photos_size():
    batch = made_up(PHOTOS, 2, {}, RNG)
    picture = Image.open(io.BytesIO(batch[0].tobytes()))
    assert (rows_of(batch), picture.format, picture.size) == (2, "JPEG", (500, 375))


def test_files(tmp_path):
    with (file := tmp_path / "Größe.NPZ").open("wb") as stream:
        np.savez(stream, ids=np.ones((2, 5), int), mask=np.ones((2, 5), int))
    assert shapes_of(from_file(TEXT, file, 1)) == {"ids": (2, 5), "mask": (2, 5)}

    np.save(tmp_path / "frame.npy", np.zeros((4, 6, 3), np.uint8))
    assert [frame.shape for frame in from_file(PHOTOS, tmp_path / "frame.npy", 2)] == [(4, 6, 3)] * 2


@pytest.mark.parametrize("name", ["empty.npy", "pickled.npy", "photo.jpg"])
def test_unusable_files(tmp_path, name):
    (tmp_path / name).touch()
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    with pytest.raises(InputError):
        from_file(TEXT, tmp_path / name, 1)
