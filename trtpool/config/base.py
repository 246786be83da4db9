"""The building blocks of every config section."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo


class Section(BaseModel):
    # YAML reads a tensor named 437 as an integer, hence coerce_numbers_to_str.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    path = folder / path.expanduser()
    if not path.exists():
        raise ValueError(f"{path} does not exist (paths are relative to the config file)")
    return path


ExistingPath = Annotated[Path, AfterValidator(_beside_config)]
