"""The settings of a model that decide which engine is built from its ONNX file."""

from typing import Literal, Self

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trtpool.config.base import ExistingPath, Section

DEFAULT_MAX_BATCH = 64


class ShapeRange(Section):
    min: tuple[NonNegativeInt, ...]
    opt: tuple[NonNegativeInt, ...]
    max: tuple[NonNegativeInt, ...]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max need the same number of dimensions")
        if not all(low <= best <= high for low, best, high in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("every dimension needs min <= opt <= max")
        return self


class BuildConfig(Section):
    path: ExistingPath
    precision: Literal["fp32", "fp16", "int8"] | None = None
    max_batch: PositiveInt | None = None
    shapes: dict[str, ShapeRange] = Field(default_factory=dict)
    workspace: ByteSize | None = None
    plugins: tuple[ExistingPath, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    """Operator types, or patterns of node names, that reduced precision leaves alone."""
    samples: ExistingPath | None = None
    tolerance: PositiveFloat | None = None

    @model_validator(mode="after")
    def _plans_are_final(self) -> Self:
        build_only = ("precision", "shapes", "workspace", "keep_fp32", "samples", "tolerance")
        if self.is_plan and (given := [key for key in build_only if getattr(self, key)]):
            raise ValueError(
                f"a ready plan cannot be changed: remove {', '.join(given)}, or name its ONNX file"
            )
        return self

    @property
    def is_plan(self) -> bool:
        return self.path.suffix.lower() in (".plan", ".engine", ".trt")
