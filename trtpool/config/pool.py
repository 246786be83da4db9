"""The top level of pool.yaml."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from trtpool import address
from trtpool.config.base import ExistingPath, Section
from trtpool.config.gateway import GatewayConfig, check_endpoint
from trtpool.config.model import ModelConfig

NAME_PATTERN = r"^\w[\w.-]*$"
ModelName = Annotated[str, Field(pattern=NAME_PATTERN, max_length=128)]
SizeLimit = Annotated[ByteSize, Field(gt=0, le=1 << 40)]


class CurveConfig(Section):
    secret_key: ExistingPath
    clients: ExistingPath


class Limits(Section):
    job_bytes: SizeLimit = ByteSize(1 << 30)
    client_jobs: Annotated[int, Field(gt=0, le=1_000_000)] = 1024
    client_bytes: SizeLimit = ByteSize(256 << 20)
    clients: PositiveInt = 1024
    pinned_bytes: ByteSize = ByteSize(8 << 30)


class Timeouts(Section):
    """In seconds."""

    start: PositiveFloat = 3600
    hang: PositiveFloat = 60
    drain: PositiveFloat = 30


class PoolConfig(Section):
    models: dict[ModelName, ModelConfig] = Field(min_length=1)
    listen: tuple[str, ...] = ()
    devices: Literal["auto", "cpu"] | tuple[int, ...] = "auto"
    workers_per_device: PositiveInt = 1
    lanes: Annotated[int, Field(ge=1, le=32)] | None = None
    http: str | None = None
    grpc: str | None = None
    gateway: GatewayConfig = GatewayConfig()
    curve: CurveConfig | None = None
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    log: Literal["plain", "json"] = "plain"
    folder: Path = Field(default_factory=Path.cwd)
    """Where relative paths and hook modules are looked for: the config file's folder."""

    @field_validator("listen", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("gateway", "limits", "timeouts", mode="before")
    @classmethod
    def _all_commented_out(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("devices", mode="before")
    @classmethod
    def _devices(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() in ("auto", "cpu"):
            return value.lower()
        numbers = [value] if type(value) is int else value
        valid = isinstance(numbers, list | tuple) and all(type(n) is int and n >= 0 for n in numbers)
        if valid and 0 < len(numbers) == len(set(numbers)):
            return numbers
        raise ValueError("use auto, cpu, or a list of distinct GPU numbers such as [0, 1]")

    @field_validator("listen")
    @classmethod
    def _addresses(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        for text in value:
            address.parse(text)
        return value

    @model_validator(mode="after")
    def _private_unless_secured(self) -> Self:
        for text in self.listen:
            if not (self.curve or address.parse(text).is_local):
                raise ValueError(
                    f"listen: {text} is reachable from other machines, which needs a `curve:` section; "
                    "make keys with `trtpool keygen`, or listen on 127.0.0.1"
                )
        for endpoint in filter(None, (self.http, self.grpc)):
            check_endpoint(endpoint, self.gateway)
        return self
