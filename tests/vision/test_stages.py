"""Whole jobs through a real engine: batching, faults that stay in their job, and hooks."""

import numpy as np
import pytest
from PIL import Image

from tests.vision.kit import COLOURS, PIXELS, saved, solid
from trtpool.config import ModelConfig
from trtpool.errors import ConfigError, InputError, JobError
from trtpool.spec import ModelSpec, TensorSpec
from trtpool.tensors import name_of
from trtpool.vision.pictures import gather
from trtpool.worker.stages import Job, public_spec

NAMES = ["red", "green", "blue"]
CLASSIFY = {"image": {}, "postprocess": {"task": "classify", "labels": NAMES, "top_k": 2}}
SPEC = ModelSpec(
    "net",
    (TensorSpec("x", "float32", (-1, 3, 32, 32)),),
    (TensorSpec("logits", "float32", (-1, 3)),),
    split=True,
)


def job(*items, first_row=0):
    files = [saved(Image.new("RGB", (90, 70), item)) if isinstance(item, str) else item for item in items]
    return Job(gather(files), first_row)


@pytest.mark.parametrize("merge", [True, False])
def test_each_job_gets_its_own_rows_and_a_bad_picture_fails_only_its_job(stages_for, gpu, merge):
    stages = stages_for(COLOURS, gpu, merge, **CLASSIFY)
    jobs = [
        job("red"),
        job("blue", b"junk", first_row=64),
        job(),
        job(*NAMES * 2, solid("green")),
        job("blue"),
    ]
    one, bad, none, many, last = stages.run(jobs)
    assert isinstance(bad, InputError) and str(bad).startswith("picture 65: ")
    assert [answer["labels"][:, 0].tolist() for answer in (one, none, many, last)] == [
        ["red"], [], [*NAMES * 2, "green"], ["blue"],
    ]  # fmt: skip
    assert one["scores"][0, 0] > 0.999


def test_masks_and_the_region_they_cover(stages_for, gpu):
    stages = stages_for(
        PIXELS, gpu, image={"resize": "letterbox", "fill": 0}, postprocess={"task": "segment"}
    )
    flag = np.hstack([solid("green", 64, 64), solid("blue", 64, 64)])
    (answer,) = stages.run([job(flag, "blue")])
    expected = np.zeros((32, 32), np.uint8)
    expected[8:24, :16], expected[8:24, 16:] = 1, 2
    np.testing.assert_array_equal(answer["mask"][0], expected, strict=True)
    assert answer["mask"].shape == (2, 32, 32)
    assert answer["region"][0].tolist() == [0, -32, 128, 96]


def test_the_worker_checks_pictures_itself(stages_for):
    stages = stages_for(COLOURS, image={"max_pixels": 100})
    unchecked = [
        np.zeros((4, 4, 3), np.float32),
        np.zeros((4, 4, 2), np.uint8),
        np.zeros(0, np.uint8),
        solid("red"),
    ]
    assert [type(result) for result in stages.run([Job([item]) for item in unchecked])] == [InputError] * 4


def test_the_public_spec_is_what_jobs_really_get(stages_for):
    spec = public_spec(ModelConfig(path=".", **CLASSIFY), SPEC)
    (answer,) = stages_for(COLOURS, **CLASSIFY).run([job("red")])
    assert spec.takes_pictures and spec.split
    assert {s.name: (s.dtype, s.shape) for s in spec.outputs} == {
        name: (name_of(array.dtype), (-1, *array.shape[1:])) for name, array in answer.items()
    }
    hooked = public_spec(ModelConfig(path=".", before="a:b", after="a:c"), SPEC)
    assert (hooked.inputs, hooked.outputs, hooked.split) == ((), (), False)


def test_a_picture_hook_gets_a_copy_and_its_exception_names_the_picture(stages_for):
    stages, frame = stages_for(COLOURS, before="sample_hooks:swap_red_and_blue", **CLASSIFY), solid("red")
    bad, good = stages.run([job("red", solid("red", height=13)), job(frame, "blue")])
    assert isinstance(bad, JobError) and "picture 1" in str(bad) and "RuntimeError: unlucky" in str(bad)
    assert good["labels"][:, 0].tolist() == ["blue", "red"]
    assert (frame == solid("red")).all()


def test_whatever_goes_wrong_in_a_tensor_hook_costs_one_job(stages_for):
    stages = stages_for(COLOURS, before="sample_hooks:from_levels", after="sample_hooks:total")
    ones = np.ones((2, 3), np.float32)
    inputs = [
        {"levels": ones},
        {"quit": ones},
        {"other": ones},
        {"levels": ones.T},
        {"levels": ones * 0},
        {"levels": ones[:1]},
    ]
    first, *errors, last = stages.run([Job(tensors) for tensors in inputs])
    assert (first["total"], last["total"], last["note"]) == (60, 30, "fine")
    assert [type(error) for error in errors] == [JobError, InputError, InputError, JobError]
    for error, reason in zip(errors, ["SystemExit", "send levels", "has shape", "unusable"], strict=True):
        assert reason in str(error)


def test_an_after_hook_sees_the_whole_job_and_its_regions(stages_for):
    (answer,) = stages_for(COLOURS, image={}, after="sample_hooks:total").run([job(*[solid("red")] * 6)])
    assert answer["total"] == pytest.approx(60)
    assert answer["region"].tolist() == [[0, 0, 80, 64]] * 6


def test_tensors_can_be_postprocessed_too(stages_for):
    batch = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    (answer,) = stages_for(PIXELS, postprocess={"task": "segment"}).run([Job({"x": batch})])
    assert list(answer) == ["mask"] and (answer["mask"] == batch.argmax(1)).all()


@pytest.mark.parametrize("hook", ["missing:f", "sample_hooks:missing", "sample_hooks:NOT_A_FUNCTION"])
def test_a_hook_that_cannot_be_used_fails_the_load(stages_for, hook):
    with pytest.raises(ConfigError, match=hook):
        stages_for(COLOURS, after=hook)
