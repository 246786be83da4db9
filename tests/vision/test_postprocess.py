"""Classes, masks and boxes, against SciPy, torchvision and cases worked out by arithmetic."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from tests.vision.kit import plain_recipe
from trtpool.config.vision import PostprocessConfig
from trtpool.errors import ConfigError
from trtpool.spec import ModelSpec, TensorSpec
from trtpool.vision.labels import read_labels
from trtpool.vision.pipeline import make_task

random = np.random.default_rng


def answer(outputs, placement=None, **settings):
    outputs = {name: np.asarray(value, np.float32) for name, value in outputs.items()}
    specs = tuple(TensorSpec(name, "float32", (-1, *a.shape[1:])) for name, a in outputs.items())
    task = make_task(PostprocessConfig(**settings), ModelSpec("net", (), specs), bool(placement))
    result = task(outputs, placement)
    assert [result[spec.name].shape[1:] for spec in task.outputs] == [spec.shape[1:] for spec in task.outputs]
    return result


def placed(width, height, resize):
    return plain_recipe(100, 100, resize=resize).place(np.array([[width, height]]))


@pytest.mark.parametrize("shape", [(4, 1000), (4, 1000, 1, 1), (4, 1, 1000)])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_top_k_is_a_stable_softmax_over_the_classes(shape, scale):
    logits = (random(0).normal(size=(4, 1000)) * scale).astype(np.float32)
    ours = answer({"y": logits.reshape(shape)}, task="classify")
    assert (ours["classes"] == np.argsort(-logits)[:, :5]).all()
    np.testing.assert_allclose(ours["scores"], -np.sort(-softmax(logits, 1))[:, :5], atol=1e-6)


def test_top_k_per_position_with_other_activations():
    logits = random(1).normal(size=(2, 3, 7)) * 100
    ours = answer({"y": logits, "z": logits}, task="classify", output="y", axis=1, activation="sigmoid")
    np.testing.assert_allclose(ours["scores"], expit(-np.sort(-logits.swapaxes(1, 2))), atol=1e-6)
    assert answer({"y": [[0.25, 0.75]]}, task="classify", activation="none")["scores"].tolist() == [
        [0.75, 0.25]
    ]


def test_masks_of_one_class_many_classes_and_channels_last():
    logits = random(2).normal(size=(2, 300, 5, 6)).astype(np.float32)
    assert (answer({"y": logits}, task="segment")["mask"] == logits.argmax(1)).all()
    assert (answer({"y": logits}, task="segment", axis=-1)["mask"] == logits.argmax(3)).all()
    assert (answer({"y": logits[:, :1]}, task="segment")["mask"] == (logits[:, 0] > 0)).all()


def test_a_labelled_mask_lists_its_classes_by_area():
    logits = np.eye(3)[[[[2, 2], [2, 0]]]].transpose(0, 3, 1, 2)
    ours = answer({"y": logits}, task="segment", labels=["sky", "road", "tree"])
    assert (ours["labels"].tolist(), ours["scores"].tolist()) == ([["tree", "sky", ""]], [[0.75, 0.25, 0]])


@pytest.mark.parametrize(
    ("resize", "box"),
    [("stretch", [160, 60, 240, 140]), ("letterbox", [160, 20, 240, 180]), ("crop", [180, 60, 220, 140])],
)
def test_every_kind_of_detector_maps_its_box_back_to_the_picture(resize, box):
    yolo, v5 = np.zeros((1, 6, 9)), np.zeros((1, 9, 7))
    yolo[0, :, 3], v5[0, 3] = [50, 50, 20, 40, 0, 0.9], [50, 50, 20, 40, 0.9, 0, 1]
    detr = {
        "logits": np.log([[[0.01, 0.01, 0.98], [0.05, 0.9, 0.05]]]),
        "where": [[[0.5, 0.5, 0.2, 0.4]] * 2],
    }
    tasks = {"detr": detr, "yolo": {"y": yolo}, "yolov5": {"y": v5}}
    tasks["yolo_end2end"] = {"y": [[[40, 30, 60, 70, 0.9, 1], [0, 0, 9, 9, 0.1, 0]]]}
    for task, outputs in tasks.items():
        ours = answer(outputs, placed(400, 200, resize), task=task, labels=["cat", "dog"], max_detections=2)
        np.testing.assert_allclose(ours["boxes"], [[box, [0, 0, 0, 0]]], atol=1e-3, err_msg=task)
        np.testing.assert_allclose(ours["scores"], [[0.9, 0]], atol=1e-6)
        assert (ours["count"], ours["classes"].tolist(), ours["labels"].tolist()) == (
            1,
            [[1, -1]],
            [["dog", ""]],
        )


def test_suppression_matches_torchvision():
    import torch
    from torchvision.ops import batched_nms, box_convert

    raw = random(3).random((7, 400), np.float32) * np.float32([[100], [100], [60], [60], [1], [1], [1]])
    boxes, (scores, classes) = (
        box_convert(torch.tensor(raw[:4].T), "cxcywh", "xyxy"),
        torch.tensor(raw[4:]).max(0),
    )
    kept = [index for index in batched_nms(boxes, scores, classes, 0.45).tolist() if scores[index] > 0.25]
    ours = answer({"y": raw[None]}, placed(100, 100, "stretch"), task="yolo", max_detections=400)
    assert ours["count"] == len(kept) < 350
    np.testing.assert_allclose(ours["boxes"][0, : len(kept)], boxes[kept].clip(0, 100), atol=1e-4)


@pytest.mark.parametrize(
    ("shapes", "settings", "reason"),
    [
        ([(1, 3)], {"task": "classify", "labels": ["a", "b"]}, "2 labels, but the model has 3"),
        ([(1, 3), (1, 3)], {"task": "classify"}, "set postprocess.output"),
        ([(1, 1)], {"task": "classify"}, "sigmoid"),
        ([(1, 3)], {"task": "classify", "axis": 0}, "class axis"),
        ([(1, 3)], {"task": "segment"}, "4 dimensions"),
        ([(1, 900, 85)], {"task": "yolo"}, "see also yolov5"),
        ([(1, 84, 900)], {"task": "yolov5"}, "see also yolo"),
        ([(1, 100, 92)], {"task": "detr"}, "boxes"),
    ],
)
def test_settings_that_do_not_fit_the_outputs(shapes, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        answer({str(n): np.zeros(shape) for n, shape in enumerate(shapes)}, placed(9, 9, "crop"), **settings)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "no\ncafé, crème\n"),
        ("a.TXT", "\ufeffno \r\ncafé, crème\r\n\r\n"),
        ("a.json", '["no", "caf\\u00e9, crème"]'),
        ("config.JSON", '\ufeff{"id2label": {"1": "café, crème", "0": "no"}, "hidden": 7}'),
        ("data.yaml", "path: x\nnames:\n  0: no\n  1: café, crème\n"),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name) == ("no", "café, crème")


@pytest.mark.parametrize(("name", "data"), [("a.txt", b""), ("a.txt", b"caf\xe9"), ("a.json", b'{"a": 1}')])
def test_unusable_label_files_are_named(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=name):
        read_labels(tmp_path / name)
