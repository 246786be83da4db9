"""What an ONNX model takes and gives. The description is plain data, usable without importing ONNX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trtpool.config.build import BuildConfig
from trtpool.spec import TensorSpec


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
    from trtpool.build import onnx_file, rows

    outline = onnx_file.load_outline(config.path)
    inputs = tuple(map(onnx_file.spec_of, onnx_file.inputs_of(outline)))
    outputs = tuple(map(onnx_file.spec_of, onnx_file.outputs_of(outline)))
    return Graph(inputs, outputs, rows.why_mixed(outline))
