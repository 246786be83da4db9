"""The building blocks of every config section."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, field_validator

_KEYWORDS = "activation", "channels", "interpolation", "log", "precision", "resize", "task"


class Section(BaseModel):
    # YAML reads a tensor named 437 as an integer, hence coerce_numbers_to_str.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @field_validator(*_KEYWORDS, mode="before", check_fields=False)
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    try:
        path = folder / path.expanduser()
        path.stat()
    except FileNotFoundError:
        raise ValueError(f"{path} does not exist (paths are relative to the config file)") from None
    except (OSError, RuntimeError) as error:  # RuntimeError: ~name is no user.
        raise ValueError(str(error)) from None
    return path


ExistingPath = Annotated[Path, AfterValidator(_beside_config)]
