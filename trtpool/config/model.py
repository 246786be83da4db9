"""One entry under `models:`."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator

from trtpool.config.base import Section
from trtpool.config.build import BuildConfig
from trtpool.config.vision import ImageConfig, PostprocessConfig

HOOK_PATTERN = r"^[\w.]+:[\w.]+$"
Hook = Annotated[str, Field(pattern=HOOK_PATTERN)]


class PadConfig(Section):
    lengths: tuple[PositiveInt, ...] = ()
    values: dict[str, float] = Field(default_factory=dict)


class ModelConfig(BuildConfig):
    independent_rows: bool | None = None
    pad: PadConfig | None = None
    image: ImageConfig | None = None
    postprocess: PostprocessConfig | None = None
    before: Hook | None = None
    after: Hook | None = None

    @field_validator("pad", "image", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        """`image: true`, or `image:` with nothing after it, turns the section on with its defaults."""
        return {} if value is True or value is None else None if value is False else value
