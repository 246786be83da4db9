"""Find the nodes of an ONNX graph through which one row of a batch could change another's result.

A numeric probe misses mixing that only some values trigger, such as "divide by 255 if the batch's
maximum is over 10". The graph shows it whatever the values are.
"""

from collections.abc import Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from trtpool.build.onnx_file import graphs_in, inputs_of, spec_of, subgraphs_of, with_shapes

_MARKER = 10007
"""Stands in for a dynamic batch size. It is prime, so its multiples show where reshapes take the batch."""

_DATA_DEPENDENT_SHAPE = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_DYNAMIC_QUANTIZATION = {
    "DynamicQuantizeLinear",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
}
_DEFAULT_AXIS = {
    "ArgMax": 0,
    "ArgMin": 0,
    "Hardmax": -1,
    "LogSoftmax": -1,
    "LpNormalization": -1,
    "Softmax": -1,
    "TopK": -1,
}
_KEEP_VALUES = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_NORMALIZE_FROM_AXIS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}


def why_mixed(outline: ModelProto) -> str | None:
    """The first reason found, or None. Changes the shapes stated in `outline`."""
    inputs = inputs_of(outline)
    first_sizes = [spec.shape[0] for spec in map(spec_of, inputs) if spec.shape]
    rows = _MARKER if -1 in first_sizes else max([1, *first_sizes[:1]])
    search = _Search(_with_batch_size(outline), rows, varying={value.name for value in inputs})
    return search.visit(outline.graph)


def _with_batch_size(outline: ModelProto) -> ModelProto:
    for graph in graphs_in(outline.graph):
        graph.ClearField("value_info")
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in inputs_of(outline):
        if spec_of(value).shape[:1] == (-1,):
            value.type.tensor_type.shape.dim[0].dim_value = _MARKER
    return with_shapes(outline)


class _Search:
    def __init__(self, model: ModelProto, rows: int, varying: set[str]) -> None:
        self.rows = rows
        self.varying = varying
        """Tensors that depend on the inputs' values, not just on weights and shapes."""
        self.shapes: dict[str, list[int]] = {}
        """0 marks an unknown size."""
        self.constants: dict[str, TensorProto | list[int] | int] = {}
        for graph in graphs_in(model.graph):
            for value in (*graph.input, *graph.value_info, *graph.output):
                if value.type.tensor_type.HasField("shape"):
                    self.shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            self.constants |= {tensor.name: tensor for tensor in graph.initializer}
            for node in graph.node:
                if node.op_type == "Constant":
                    self.constants[node.output[0]] = onnx.helper.get_attribute_value(node.attribute[0])
                elif node.op_type in _KEEP_VALUES and node.input[0] in self.constants:
                    self.constants[node.output[0]] = self.constants[node.input[0]]

    def visit(self, graph: GraphProto) -> str | None:
        for node in graph.node:
            varies = node.op_type not in ("Shape", "Size") and not self.varying.isdisjoint(node.input)
            if varies and (reason := self._judge(node)):
                return f"its {node.op_type} node {node.name or node.output[0]!r} {reason}"
            for body in subgraphs_of(node):
                if varies:
                    self.varying.update(value.name for value in body.input)
                if reason := self.visit(body):
                    return reason
                varies = varies or any(value.name in self.varying for value in body.output)
            if varies:
                self.varying.update(filter(None, node.output))
        return None

    def _judge(self, node: NodeProto) -> str | None:
        if node.op_type in _DATA_DEPENDENT_SHAPE:
            return "gives a shape that depends on the data"
        if self._pairs_rows(node):
            return "pairs each row with every other"
        if self.rows == 1 or node.input[0] not in self.varying:
            return None
        if node.op_type in _DYNAMIC_QUANTIZATION:
            return "takes its scale from the whole batch"
        shape = self.shapes.get(node.input[0])
        axes = self._axes_mixed(node, len(shape or ()))
        batch = self._batch_axis(shape)
        if batch is None:
            return None
        if axes is None or batch in axes or (shape and batch - len(shape) in axes):
            return "works across the batch axis"
        return None

    def _pairs_rows(self, node: NodeProto) -> bool:
        """Whether the batch is on two axes of an output, as in attention between rows."""
        shapes = (self.shapes.get(name, ()) for name in node.output)
        return any(sum(size > 0 and size % _MARKER == 0 for size in shape) > 1 for shape in shapes)

    def _batch_axis(self, shape: list[int] | None) -> int | None:
        if shape is None:
            return 0
        multiples = [axis for axis, size in enumerate(shape) if size and size % self.rows == 0]
        # A small fixed batch size divides many sizes by chance, so an unknown first axis comes first.
        if shape[:1] == [0] and not (multiples and self.rows == _MARKER):
            return 0
        return min(multiples, default=None)

    def _axes_mixed(self, node: NodeProto, rank: int) -> Sequence[int] | None:
        """The axes of its first input that the node combines values along. None means all, or unknown."""
        op = node.op_type
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if op.startswith("Reduce") or op in ("CumSum", "CumProd"):
            given = self._constant(node.input[1]) if any(node.input[1:]) else attributes.get("axes", [])
            return given or ([] if attributes.get("noop_with_empty_axes") else None)
        if op in _DEFAULT_AXIS:
            return [attributes.get("axis", _DEFAULT_AXIS[op])]
        if op in _NORMALIZE_FROM_AXIS:
            first = attributes.get("axis", -1)
            return range(first, 0 if first < 0 else max(rank, first + 1))
        if op == "MeanVarianceNormalization":
            return list(attributes.get("axes", (0, 2, 3)))
        if op == "BatchNormalization" and (attributes.get("training_mode") or any(node.output[1:])):
            return [0]
        return []

    def _constant(self, name: str) -> list[int] | None:
        value = self.constants.get(name)
        if isinstance(value, TensorProto):
            return None if value.external_data else onnx.numpy_helper.to_array(value).ravel().tolist()
        return [value] if isinstance(value, int) else value
