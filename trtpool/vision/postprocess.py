"""Scores to answers: what all tasks share, then classes and masks. Detections are in detect.py."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trtpool.config.vision import PostprocessConfig
from trtpool.errors import ConfigError, JobError
from trtpool.spec import Shape, TensorSpec
from trtpool.tensors import Array, Tensors, name_of
from trtpool.vision.labels import read_labels
from trtpool.vision.recipe import Placement


class BestClass(NamedTuple):
    """A first step that shrinks large scores, and that the GPU can do before they are copied.

    It gives `best`, the winning class at each position. Where the first `lead` channels are not
    classes, `kept` holds them and then the winning score, along its last axis.
    """

    axis: int
    lead: int
    index_type: np.dtype[Any]

    def around_axis(self, shape: Shape) -> tuple[Shape, int, Shape]:
        return shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]

    def __call__(self, scores: Array) -> Tensors:
        scores = np.moveaxis(scores, self.axis, -1)
        lead, classes = scores[..., : self.lead], scores[..., self.lead :]
        best = classes.argmax(-1, keepdims=True)
        kept = np.concatenate([lead, np.take_along_axis(classes, best, -1)], -1) if self.lead else lead
        return {"best": best[..., 0].astype(self.index_type), "kept": kept.astype(np.float32)}


class Task(ABC):
    """Turns a batch of a model's outputs into answers with one row per input row."""

    outputs: tuple[TensorSpec, ...]
    first_step: BestClass | None = None

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        self.config = config
        names = [spec.name for spec in outputs if config.output in (None, spec.name)]
        if len(names) != 1:
            raise ConfigError(f"set postprocess.output to one of {[spec.name for spec in outputs]}")
        self.source = next(spec for spec in outputs if spec.name == names[0])
        labels = read_labels(config.labels_file) if config.labels_file else config.labels
        self.labels = np.array(labels, str)

    def __call__(self, outputs: Tensors, placement: Placement | None) -> Tensors:
        if self.first_step:
            outputs = self.first_step(outputs[self.source.name])
        return self.finish(outputs, placement)

    @abstractmethod
    def finish(self, outputs: Tensors, placement: Placement | None) -> Tensors:
        """Takes the result of `first_step` if there is one, and the model's outputs otherwise."""

    def _class_axis(self, default: int, min_rank: int) -> int:
        rank, axis = len(self.source.shape), default if self.config.axis is None else self.config.axis
        if rank < min_rank:
            raise self._misfit(f"at least {min_rank} dimensions")
        if not 0 < abs(axis) < rank:
            raise self._misfit(f"a class axis after the batch axis, not postprocess.axis {axis}")
        return axis % rank

    def _check_labels(self, *class_counts: int) -> None:
        if len(self.labels) and min(class_counts) > 0 and len(self.labels) not in class_counts:
            raise ConfigError(
                f"postprocess has {len(self.labels)} labels, but the model has {class_counts[0]} classes"
            )

    def _class_specs(self, shape: Shape) -> tuple[TensorSpec, ...]:
        specs = TensorSpec("classes", "int32", shape), TensorSpec("scores", "float32", shape)
        return (
            (*specs, TensorSpec("labels", name_of(self.labels.dtype), shape)) if len(self.labels) else specs
        )

    def _named(self, classes: Array, scores: Array) -> Tensors:
        """Class -1 is padding, and its label is empty."""
        answer = {"classes": classes.astype(np.int32), "scores": scores.astype(np.float32)}
        if len(self.labels):
            if classes.max(initial=0) >= len(self.labels):
                raise JobError(
                    f"the model gave class {classes.max()}, but there are only {len(self.labels)} labels"
                )
            answer["labels"] = self.labels[classes]
            answer["labels"][classes < 0] = ""
        return answer

    def _misfit(self, needs: str) -> ConfigError:
        return ConfigError(
            f"`task: {self.config.task}` needs {needs}, "
            f"but output {self.source.name!r} is {self.source.describe_shape()}"
        )


class Classify(Task):
    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(config, outputs)
        shape = self.source.shape
        # Convolutional heads leave (batch, classes, 1, 1).
        self._axis = self._class_axis(1 if set(shape[2:]) <= {1} else -1, min_rank=2)
        self._ones = tuple(axis for axis in range(1, len(shape)) if axis != self._axis and shape[axis] == 1)
        classes = shape[self._axis]
        if classes == 1 and config.activation in (None, "softmax"):
            raise self._misfit("two or more classes for a softmax (or set `activation: sigmoid`)")
        self._check_labels(classes)
        others = [size for axis, size in enumerate(shape) if axis not in (0, self._axis, *self._ones)]
        self.outputs = self._class_specs((-1, *others, min(config.top_k, classes)))

    def finish(self, outputs: Tensors, placement: Placement | None) -> Tensors:
        logits = np.expand_dims(outputs[self.source.name], -1).swapaxes(self._axis, -1)
        logits = logits.squeeze((self._axis, *self._ones)).astype(np.float32, copy=False)
        k = min(self.config.top_k, logits.shape[-1])
        classes = np.sort(np.argpartition(logits, -k)[..., -k:])  # so that equal scores keep their order
        order = np.argsort(-np.take_along_axis(logits, classes, -1), kind="stable")
        classes = np.take_along_axis(classes, order, -1)
        scores = activate(logits, self.config.activation or "softmax")
        return self._named(classes, np.take_along_axis(scores, classes, -1))


class Segment(Task):
    """The mask keeps the model's resolution, so that pictures of any sizes share one array.

    With labels, the answer also lists the classes that cover most of the mask, scored by their share.
    """

    def __init__(self, config: PostprocessConfig, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(config, outputs)
        self._axis = self._class_axis(1, min_rank=4)
        step = BestClass(
            self._axis, 0, np.dtype(np.uint8 if 0 < self.source.shape[self._axis] <= 256 else np.int32)
        )
        before, classes, after = step.around_axis(self.source.shape)
        self._check_labels(2 if classes == 1 else classes)
        self.first_step = None if classes == 1 else step
        self.outputs = (TensorSpec("mask", step.index_type.name, (-1, *before[1:], *after)),)
        if len(self.labels):
            self.outputs += self._class_specs((-1, min(config.top_k, len(self.labels))))

    def finish(self, outputs: Tensors, placement: Placement | None) -> Tensors:
        if self.first_step:
            mask = outputs["best"]
        else:
            logits = outputs[self.source.name].squeeze(self._axis).astype(np.float32, copy=False)
            scores = activate(logits, "none" if self.config.activation == "none" else "sigmoid")
            mask = (scores > (0.5 if self.config.threshold is None else self.config.threshold)).view(np.uint8)
        answer = {"mask": mask, **self._largest(mask)} if len(self.labels) else {"mask": mask}
        return {**answer, "region": placement.region()} if placement else answer

    def _largest(self, masks: Array) -> Tensors:
        count = max(len(self.labels), int(masks.max(initial=0)) + 1)
        shares = np.zeros((len(masks), count))
        for row, mask in enumerate(masks):
            shares[row] = np.bincount(mask.ravel(), minlength=count) / mask.size
        classes = np.argsort(-shares, kind="stable")[:, : min(self.config.top_k, len(self.labels))]
        shares = np.take_along_axis(shares, classes, -1)
        return self._named(np.where(shares > 0, classes, -1), shares)


def activate(logits: Array, activation: str) -> Array:
    """Along the last axis, without overflow however large the logits are."""
    if activation == "softmax":
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))
    return 0.5 + 0.5 * np.tanh(logits / 2) if activation == "sigmoid" else logits
