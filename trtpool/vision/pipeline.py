"""Pictures through one lane to answers."""

from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np

from trtpool.backends.base import GpuLane, Lane
from trtpool.config.vision import PostprocessConfig
from trtpool.errors import ConfigError
from trtpool.spec import ModelSpec
from trtpool.tensors import Array, Tensors
from trtpool.vision.detect import Detector, Detr, Yolo, YoloEndToEnd, YoloV5
from trtpool.vision.postprocess import Classify, Segment, Task
from trtpool.vision.preprocess import Faults, preprocess
from trtpool.vision.recipe import Recipe

_TASKS: dict[str, type[Task]] = {
    "classify": Classify,
    "segment": Segment,
    "detr": Detr,
    "yolo": Yolo,
    "yolov5": YoloV5,
    "yolo_end2end": YoloEndToEnd,
}


def make_task(config: PostprocessConfig, spec: ModelSpec, pictures: bool) -> Task:
    task = _TASKS[config.task](config, spec.outputs)
    if isinstance(task, Detector) and not pictures:
        raise ConfigError(
            f"`task: {config.task}` maps boxes back to pictures, so it needs an `image:` section"
        )
    return task


class Pipeline:
    """On the CPU. `with_region` adds each picture's region to the raw outputs, for a hook to use."""

    def __init__(
        self, recipe: Recipe, task: Task | None, spec: ModelSpec, lane: Lane, with_region: bool
    ) -> None:
        self._recipe, self._task, self._spec, self._lane = recipe, task, spec, lane
        self._with_region = with_region

    def warm(self) -> None:
        """The CPU has nothing to compile or allocate."""

    def run(self, pictures: Sequence[Array]) -> tuple[Tensors, Faults]:
        """Any number of pictures but none. The answers are valid until the next call."""
        limit = self._spec.max_batch
        if len(pictures) <= limit:
            return self._batch(pictures)
        parts: list[Tensors] = []
        faults: Faults = {}
        for start in range(0, len(pictures), limit):
            answers, bad = self._batch(pictures[start : start + limit])
            parts.append({name: np.array(array, ndmin=1) for name, array in answers.items()})
            faults |= {start + row: fault for row, fault in bad.items()}
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, faults

    def _batch(self, pictures: Sequence[Array]) -> tuple[Tensors, Faults]:
        rows = len(pictures)
        padded = next(size for size in self._spec.batch_sizes if size >= rows) if self._spec.merge else rows
        self._lane.prepare({self._recipe.name: self._recipe.shape(padded)})
        sizes, faults = self._fill(pictures)
        self._lane.execute()
        outputs = self._collect()
        if padded > rows:
            outputs = {name: array[:rows] for name, array in outputs.items()}
        if self._task:
            return self._task.finish(outputs, self._recipe.place(sizes)), faults
        return {
            "region": self._recipe.place(sizes).region(),
            **outputs,
        } if self._with_region else outputs, faults

    def _fill(self, pictures: Sequence[Array]) -> tuple[Array, Faults]:
        batch, sizes, faults = preprocess(pictures, self._recipe)
        self._lane.upload(self._recipe.name, [batch])
        return sizes, faults

    def _collect(self) -> Tensors:
        outputs, task = self._lane.fetch(), self._task
        return task.first_step(outputs[task.source.name]) if task and task.first_step else outputs


class GpuPipeline(Pipeline):
    def __init__(
        self, recipe: Recipe, task: Task | None, spec: ModelSpec, lane: Lane, with_region: bool
    ) -> None:
        from trtpool.backends.cuda import CudaDevice
        from trtpool.vision.gpu import GpuBestClass, GpuPreprocessor

        super().__init__(recipe, task, spec, lane, with_region)
        self._gpu_lane = cast(GpuLane, lane)
        self._preprocessor = GpuPreprocessor(recipe, self._gpu_lane.stream)
        CudaDevice.current.before_detach(self._preprocessor.close)
        self._first_step = None
        if task and task.first_step and task.source.dtype in ("float16", "float32"):
            self._first_step = GpuBestClass(task.first_step, task.source.dtype, self._gpu_lane.stream)

    def warm(self) -> None:
        """nvJPEG allocates on its first full batch."""
        _, photo = cv2.imencode(".jpg", np.zeros((375, 500, 3), np.uint8))
        self.run([photo] * self._spec.max_batch)

    def _fill(self, pictures: Sequence[Array]) -> tuple[Array, Faults]:
        return self._preprocessor.fill(pictures, self._gpu_lane.tensor(self._recipe.name))

    def _collect(self) -> Tensors:
        if not (self._task and self._first_step):
            return super()._collect()
        reduced = self._first_step(self._gpu_lane.tensor(self._task.source.name))
        self._gpu_lane.wait()
        return reduced
