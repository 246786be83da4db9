"""The `image:` and `postprocess:` sections of a model."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from trtpool.config.base import ExistingPath, Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Task = Literal["classify", "segment", "detr", "yolo", "yolov5", "yolo_end2end"]


class ImageConfig(Section):
    """A pixel becomes (value * scale - mean) / std, with mean and std in the model's channel order."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    scale: PositiveFloat = 1 / 255
    channels: Literal["rgb", "bgr"] = "rgb"
    interpolation: Literal["linear", "antialias", "bicubic"] = "linear"
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    crop_fraction: Annotated[float, Field(ge=0.25, le=1)] = 1.0
    fill: Annotated[int, Field(ge=0, le=255)] = 114
    size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width, for a model that leaves them open."""
    max_pixels: PositiveInt = 64_000_000

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_for_all_channels(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _crop_only(self) -> Self:
        if self.crop_fraction != 1 and self.resize != "crop":
            raise ValueError("crop_fraction needs `resize: crop`")
        return self

    @model_validator(mode="after")
    def _mean_among_the_pixels(self) -> Self:
        if "scale" not in self.model_fields_set and max(self.mean, default=0) > 1:
            raise ValueError("pixels are scaled to 0..1, so divide mean and std by 255, or set `scale: 1`")
        return self


class PostprocessConfig(Section):
    task: Task
    labels: tuple[str, ...] = ()
    labels_file: ExistingPath | None = None
    output: str | None = None
    """The output that holds the class scores, where the model has several."""
    axis: int | None = None
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    top_k: PositiveInt = 5
    threshold: Fraction | None = None
    iou: Fraction = 0.45
    max_detections: Annotated[int, Field(ge=1, le=10_000)] = 100

    @model_validator(mode="after")
    def _one_source_of_labels(self) -> Self:
        if self.labels and self.labels_file:
            raise ValueError("give labels or labels_file, not both")
        return self
