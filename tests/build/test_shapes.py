import pytest

from trtpool.build.shapes import UNLIMITED, profile, with_ranges
from trtpool.config.build import BuildConfig
from trtpool.errors import ConfigError
from trtpool.spec import TensorSpec

IMAGE = TensorSpec("image", "float32", (-1, 3, -1, 8), ("n", "", "height", ""))
IDS = TensorSpec("input_ids", "int64", (-1, -1), ("n", "length"))
MASK = TensorSpec("mask", "bool", (-1, -1, -1), ("", "length", "length"))
TEXT = {"input_ids": {"min": [1, 2], "opt": [8, 16], "max": [32, 128]}}


def settings(**options):
    return BuildConfig(path=__file__, **options)


def ranges(inputs, required=True, **options):
    return [spec.ranges[0] for spec in with_ranges(inputs, settings(**options), required)]


def test_the_batch_defaults_to_64_and_is_tuned_for_a_large_one():
    inputs = [TensorSpec("x", "float32", (-1, 4)), TensorSpec("scale", "float32", ())]
    assert ranges(inputs) == [((1, 4), (64, 4)), ((), ())]
    assert profile(inputs, settings())["x"].opt == (32, 4)
    assert profile(inputs, settings(max_batch=4))["x"].opt == (4, 4)


def test_inputs_follow_by_dimension_name_and_by_batch():
    assert ranges([IDS, MASK], shapes=TEXT) == [((1, 2), (32, 128)), ((1, 2, 2), (32, 128, 128))]


def test_max_batch_narrows_the_shapes():
    assert ranges([IDS], shapes=TEXT, max_batch=4) == [((1, 2), (4, 128))]


def test_a_dynamic_height_needs_a_range_only_on_the_gpu():
    with pytest.raises(ConfigError, match=r"axis 2 \('height'\) of input 'image'"):
        ranges([IMAGE])
    assert ranges([IMAGE], required=False) == [((1, 3, 0, 8), (64, 3, UNLIMITED, 8))]


def test_the_range_of_a_shape_tensor_bounds_its_values_and_not_its_shape():
    size = {"size": {"min": [1, 1], "opt": [2, 3], "max": [8, 8]}}
    assert ranges([TensorSpec("size", "int64", (2,))], shapes=size) == [((2,), (2,))]


def only(*shape):
    return {"min": shape, "opt": shape, "max": shape}


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"inputids": only(1, 8)}}, "no input 'inputids'.*did you mean 'input_ids'"),
        ({"shapes": {"input_ids": only(1, 8, 8)}}, "does not fit input 'input_ids'"),
        ({"shapes": {"image": only(1, 4, 8, 8)}}, "does not fit input 'image'"),
        ({"shapes": TEXT | {"mask": only(1, 8, 8)}}, "dimension 'length'"),
        ({"shapes": TEXT, "max_batch": 64}, "max_batch is 64, but shapes gives 'input_ids' 1 to 32"),
    ],
)
def test_mistakes_are_named(options, message, required):
    with pytest.raises(ConfigError, match=message):
        ranges([IDS, MASK, IMAGE], required, **options)


def test_a_ready_plan_takes_no_build_settings(here):
    (here / "m.plan").touch()
    with pytest.raises(ValueError, match="remove precision"):
        BuildConfig(path="m.plan", precision="fp16")
