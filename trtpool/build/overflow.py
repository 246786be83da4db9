"""Choose the nodes that must stay in FP32, because FP16 ends at 65504 and counts exactly only to 2048."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto

from trtpool.build.onnx_file import is_plugin, reads_of, subgraphs_of
from trtpool.errors import ConfigError

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = 1e-6
"""Below this FP16 has a digit or none, so an epsilon would become something else."""

_MASK_BELOW = -1e8
_MASK_VALUE = -3e4
"""Far enough down to vanish in a softmax, with room to add a score without reaching -inf."""

_GROW = {"Pow", "Exp", "CumSum", "CumProd", "Reciprocal"}
_GROW |= {
    "ReduceSum",
    "ReduceSumSquare",
    "ReduceL1",
    "ReduceL2",
    "ReduceProd",
    "ReduceLogSum",
    "ReduceLogSumExp",
}
_MOVE = {"Constant", "ConstantOfShape", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
_MOVE |= {"Expand", "Slice", "Split", "Concat", "Gather", "Tile"}
_KEEP_LARGE = _MOVE | {
    "Add",
    "Sub",
    "Neg",
    "Abs",
    "Clip",
    "Min",
    "Max",
    "Sqrt",
    "Cast",
    "ReduceMean",
    "ReduceMax",
}
_SHRINK = {"Div", "Mul", "Log", "Tanh", "Sigmoid", "Softmax", "Greater", "Less"}
_FP32_ONLY = {"NonMaxSuppression", "Range", "Upsample", "RoiAlign"}


def named_by(patterns: Sequence[str], nodes: Iterable[NodeProto]) -> set[str]:
    """The nodes that `keep_fp32` names, by operator type or by a pattern such as "/head/*"."""
    kinds = {node.name: node.op_type for node in nodes}
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {name for name, op in kinds.items() if pattern in (op, name) or fnmatchcase(name, pattern)}
        if not matches:
            raise ConfigError(
                f"keep_fp32: {pattern!r} is neither an operator type nor a node name in this model"
            )
        chosen |= matches
    return chosen


def soften_masks(graph: GraphProto) -> None:
    """Replace the "minus infinity" of attention masks, so attention can stay in FP16 and be fused."""
    bounds = {name for node in graph.node if node.op_type in ("Clip", "Max") for name in node.input[1:]}
    for name, tensor in _constants(graph).items():
        values = onnx.numpy_helper.to_array(tensor)
        masked = np.isfinite(values) & (values < _MASK_BELOW)
        if masked.any() and name not in bounds:
            softened = np.where(masked, np.float32(_MASK_VALUE), values)
            tensor.CopyFrom(onnx.numpy_helper.from_array(softened, tensor.name))


def fragile_nodes(graph: GraphProto) -> set[str]:
    """The names of the top-level nodes to leave in FP32. The graph's nodes must be sorted and named."""
    makers = {name: node for node in graph.node for name in node.output}
    users = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            users[name].append(node)
    varying = _varying(graph)
    large = {name for name, tensor in _constants(graph).items() if _out_of_range(tensor)}
    fragile: dict[str, NodeProto] = {}

    for node in graph.node:
        op = node.op_type
        squares = op == "Pow" or (op == "Mul" and node.input[0] == node.input[1])
        gets_large = not large.isdisjoint(node.input)
        scales = op in ("Mul", "Div") and not varying.issuperset(node.input)
        if squares or op in _GROW or (gets_large and (scales or op in _KEEP_LARGE)):
            large.update(node.output)
        elif gets_large and (
            op in _SHRINK or not all(name in varying for name in large.intersection(node.input))
        ):
            pass  # The last step of a normalisation, or a layer whose own weights do not fit.
        elif (
            op not in _FP32_ONLY
            and not is_plugin(node)
            and (op in _MOVE or not varying.isdisjoint(node.output))
        ):
            continue  # What remains is arithmetic on shapes and weights, which costs nothing in FP32.
        fragile[node.name] = node
        if squares:
            fragile |= {step.name: step for step in _centring(node, makers)}

    # The constants of a fragile node must not be rounded on their way to it.
    for node in reversed(graph.node):
        needed = any(user.name in fragile for name in node.output for user in users[name])
        if needed and varying.isdisjoint(node.output):
            fragile[node.name] = node
    return {name for name, node in fragile.items() if not subgraphs_of(node)}


def _centring(square: NodeProto, makers: dict[str, NodeProto]) -> list[NodeProto]:
    """The `x - mean(x)` before a variance. It cancels the leading digits, of which FP16 has only three."""
    difference = makers.get(square.input[0])
    if difference is None or difference.op_type != "Sub":
        return []
    mean = makers.get(difference.input[1])
    return [difference, mean] if mean is not None and mean.op_type == "ReduceMean" else []


def _varying(graph: GraphProto) -> set[str]:
    """The tensors that depend on the inputs' values."""
    varying = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(reads_of(node)):
            varying.update(node.output)
    return varying


def _constants(graph: GraphProto) -> dict[str, TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Constant", "ConstantOfShape") and node.attribute:
            constants[node.output[0]] = node.attribute[0].t
    return {name: tensor for name, tensor in constants.items() if tensor.data_type == TensorProto.FLOAT}


def _out_of_range(tensor: TensorProto) -> bool:
    magnitudes = np.abs(onnx.numpy_helper.to_array(tensor))
    largest = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
    return largest > _LARGEST or 0 < largest < _SMALLEST
