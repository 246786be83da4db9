"""What an ONNX model takes and gives. The description is plain data, usable without importing ONNX."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trtpool.config.build import BuildConfig
from trtpool.errors import EngineError
from trtpool.spec import TensorSpec

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Graph:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    mixes_rows: str | None
    """Why one row's result may depend on the other rows of its batch, or None."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after JSON has turned its tuples into lists."""
        inputs, outputs = (
            tuple(
                TensorSpec(t["name"], t["dtype"], tuple(t["shape"]), tuple(t["dims"])) for t in fields[side]
            )
            for side in ("inputs", "outputs")
        )
        return cls(inputs, outputs, fields["mixes_rows"])


def describe(config: BuildConfig) -> Graph:
    from trtpool.build.onnx_file import load_outline

    return describe_outline(load_outline(config.path), config.path)


def describe_outline(outline: "ModelProto", path: Path) -> Graph:
    from trtpool.build import onnx_file, rows

    declared = onnx_file.inputs_of(outline)
    inputs = tuple(map(onnx_file.spec_of, declared))
    if not inputs:
        raise EngineError(f"{path} has no inputs; export it again with an example input that it uses")
    if vague := [value.name for value in declared if not value.type.tensor_type.HasField("shape")]:
        raise EngineError(
            f"{path} does not say how many axes the input {vague[0]!r} has; "
            "export it again with a shape, whose sizes may be dynamic"
        )
    outputs = tuple(map(onnx_file.spec_of, onnx_file.outputs_of(outline)))
    return Graph(inputs, outputs, rows.why_mixed(outline))
