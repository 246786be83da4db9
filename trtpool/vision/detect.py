"""Detections from DETR-style and YOLO-style outputs, in the original picture's pixels."""

from abc import abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np

from trtpool.config.vision import PostprocessConfig
from trtpool.errors import ConfigError
from trtpool.spec import TensorSpec
from trtpool.tensors import Array, Tensors
from trtpool.vision.postprocess import BestClass, Task, activate
from trtpool.vision.recipe import Placement

MAX_CANDIDATES = 5000
"""Suppression takes quadratic time, so only the best candidates of a picture enter it."""


class Detector(Task):
    """Every picture gets `max_detections` places, best first; `count` says how many are real."""

    threshold = 0.25
    suppress = False

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(config, outputs)
        if len(self.source.shape) != 3:
            raise self._misfit("3 dimensions")
        if config.threshold is not None:
            self.threshold = config.threshold
        shape = (-1, config.max_detections)
        boxes = TensorSpec("boxes", "float32", (*shape, 4))
        self.outputs = (TensorSpec("count", "int32", (-1,)), boxes, *self._class_specs(shape))

    @abstractmethod
    def candidates(self, outputs: Tensors, canvas: Array) -> tuple[Array, Array, Array]:
        """For each picture and candidate: x0, y0, x1, y1 in the input's pixels; the score; the class."""

    def finish(self, outputs: Tensors, placement: Placement | None) -> Tensors:
        assert placement, "detection is refused at load without `image:`"
        all_boxes, all_scores, all_classes = self.candidates(outputs, placement.canvas)
        shape = len(all_scores), self.config.max_detections
        boxes, scores, classes = np.zeros((*shape, 4)), np.zeros(shape), np.full(shape, -1)
        for row, found in enumerate(zip(all_boxes, all_scores, all_classes, strict=True)):
            kept = self._select(*found)
            for target, values in zip((boxes, scores, classes), found, strict=True):
                target[row, : len(kept)] = values[kept]
        real = classes >= 0
        boxes = placement.to_picture(boxes).clip(0, np.tile(placement.size, 2)[:, None]) * real[..., None]
        return {
            "count": real.sum(1, np.int32),
            "boxes": boxes.astype(np.float32),
            **self._named(classes, scores),
        }

    def _select(self, boxes: Array, scores: Array, classes: Array) -> Array:
        kept = np.flatnonzero(scores > self.threshold)
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        if self.suppress and len(kept) > 1:
            kept = kept[:MAX_CANDIDATES]
            corner, far = np.hsplit(boxes[kept], 2)
            # OpenCV takes a corner and a size, and keeps classes apart only if no corner is negative.
            rectangles = np.hstack([corner - corner.min(), far - corner])
            lists = rectangles.tolist(), scores[kept].tolist(), classes[kept].tolist()
            kept = kept[np.asarray(cv2.dnn.NMSBoxesBatched(*lists, 0, self.config.iou), int)]
        return kept[: self.config.max_detections]


class Detr(Detector):
    """Logits (batch, queries, classes) and boxes (batch, queries, 4) as fractions of the input."""

    threshold = 0.5

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        others = [spec for spec in outputs if spec.name != config.output and len(spec.shape) == 3]
        boxes = [spec for spec in others if spec.shape[2] == 4]
        if len(boxes) != 1:  # three classes and "no object", or sizes that the exporter left open
            boxes = [spec for spec in others if "box" in spec.name.lower()]
        if len(boxes) != 1:
            shapes = {spec.name: spec.shape for spec in outputs}
            raise ConfigError(
                f"`task: detr` needs logits and one output of (batch, queries, 4) boxes, but got {shapes}"
            )
        self._boxes = boxes[0].name
        super().__init__(config, [spec for spec in outputs if spec.name != self._boxes])
        self._activation = config.activation or "softmax"
        classes = self.source.shape[2]
        self._check_labels(classes - (self._activation == "softmax"), classes)

    def candidates(self, outputs: Tensors, canvas: Array) -> tuple[Array, Array, Array]:
        scores = activate(outputs[self.source.name].astype(np.float32), self._activation)
        if self._activation == "softmax":
            scores = scores[..., :-1]  # the last class is "no object"
        return _corners(outputs[self._boxes]) * np.tile(canvas, 2), scores.max(-1), scores.argmax(-1)


class Yolo(Detector):
    """(batch, 4 + classes, anchors), as YOLOv8 and YOLO11 give."""

    suppress = True
    first_step = BestClass(axis=1, lead=4, index_type=np.dtype(np.int32))

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(config, outputs)
        _, channels, anchors = self.source.shape
        if 0 <= channels < 5 or 0 <= anchors < channels:
            raise self._misfit("(batch, 4 + classes, anchors); see also yolov5 and yolo_end2end")
        self._check_labels(channels - 4)

    def candidates(self, outputs: Tensors, canvas: Array) -> tuple[Array, Array, Array]:
        return _corners(outputs["kept"]), outputs["kept"][..., 4], outputs["best"]


class YoloV5(Detector):
    """(batch, anchors, 4 + objectness + classes), as YOLOv5 and YOLOv7 give."""

    suppress = True
    first_step = BestClass(axis=2, lead=5, index_type=np.dtype(np.int32))

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(config, outputs)
        _, anchors, channels = self.source.shape
        if 0 <= channels < 6 or 0 <= anchors < channels:
            raise self._misfit("(batch, anchors, 5 + classes); see also yolo and yolo_end2end")
        self._check_labels(channels - 5)

    def candidates(self, outputs: Tensors, canvas: Array) -> tuple[Array, Array, Array]:
        kept = outputs["kept"]
        return _corners(kept), kept[..., 4] * kept[..., 5], outputs["best"]


class YoloEndToEnd(Detector):
    """(batch, detections, 6) as x0, y0, x1, y1, score and class, from models that need no suppression."""

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(config, outputs)
        if self.source.shape[2] not in (6, -1):
            raise self._misfit("(batch, detections, 6); see also yolo and yolov5")

    def candidates(self, outputs: Tensors, canvas: Array) -> tuple[Array, Array, Array]:
        found = outputs[self.source.name].astype(np.float32)
        return found[..., :4], found[..., 4], found[..., 5]


def _corners(boxes: Array) -> Array:
    """From centre, width and height."""
    boxes = boxes.astype(np.float32, copy=False)
    centre, half = boxes[..., :2], boxes[..., 2:4] / 2
    return np.concatenate([centre - half, centre + half], -1)
