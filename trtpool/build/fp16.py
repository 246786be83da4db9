"""Put FP16 into an ONNX graph. TensorRT 11 and RTX have no flag for it: they build the types they find."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

import onnx
from onnx import GraphProto, ModelProto, TensorProto
from onnxruntime.transformers.float16 import convert_float_to_float16

from trtpool.build import overflow
from trtpool.build.onnx_file import graphs_in, is_plugin, reads_of
from trtpool.errors import BuildError


def is_half(model: ModelProto) -> bool:
    """Converting such a model again would undo the FP32 parts that its author chose."""
    graph = model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    heavy = (node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm"))
    return any(types.get(node.output[0]) == TensorProto.FLOAT16 for node in heavy)


def to_fp16(model: ModelProto, keep_fp32: Sequence[str] = ()) -> ModelProto:
    """Convert, in place, a model from `onnx_file.load`. Its inputs and outputs keep their types."""
    graph = model.graph
    _check_plugin_types(graph)
    _sort_and_prune(graph)
    overflow.soften_masks(graph)
    kept = overflow.fragile_nodes(graph) | overflow.named_by(keep_fp32, graph.node)
    _unshare_weights(graph, kept)
    _spell_out_zeros(graph)
    interface = {value.name for value in (*graph.input, *graph.output)}
    inner = [value for value in graph.value_info if value.name not in interface]
    graph.ClearField("value_info")
    graph.value_info.extend(inner)

    convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, op_block_list=[], node_block_list=kept
    )
    _skip_round_trips(graph)
    _sort_and_prune(graph)
    graph.ClearField("value_info")  # The converter marks even the weights that it left alone as FP16.
    return model


def _check_plugin_types(graph: GraphProto) -> None:
    typed = {value.name for value in (*graph.value_info, *graph.output) if value.type.tensor_type.elem_type}
    for node in filter(is_plugin, graph.node):
        if not typed.issuperset(node.output):
            raise BuildError(
                f"cannot convert to FP16 around the {node.op_type} node {node.name!r}, as the model does "
                "not state the types of its outputs. Add them to the graph's value_info, or drop `precision`"
            )


def _unshare_weights(graph: GraphProto, kept: set[str]) -> None:
    """Give the FP32 nodes their own weights: one that an FP16 node reads too would be rounded."""
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    copied = set()
    for node in graph.node:
        for position, name in enumerate(node.input):
            if node.name in kept and name in weights:
                node.input[position] = f"{name}_fp32"
                copied.add(name)
    for name in sorted(copied):
        graph.initializer.append(weights[name])
        graph.initializer[-1].name = f"{name}_fp32"


def _spell_out_zeros(graph: GraphProto) -> None:
    """ConstantOfShape gives FP32 zeros by default, which ONNX Runtime 1.30 and older forget to convert."""
    zero = onnx.helper.make_tensor("value", TensorProto.FLOAT, [1], [0])
    for node in (node for body in graphs_in(graph) for node in body.node):
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(onnx.helper.make_attribute("value", zero))


def _skip_round_trips(graph: GraphProto) -> None:
    """The converter casts to FP16 and back between any two FP32 nodes, which overflows just the same."""
    casts = {node.output[0]: node for node in graph.node if node.op_type == "Cast"}
    for back in list(casts.values()):
        there = casts.get(back.input[0])
        if there is not None and _target(back) == TensorProto.FLOAT and _target(there) == TensorProto.FLOAT16:
            back.input[0] = there.input[0]


def _target(cast: onnx.NodeProto) -> int:
    return int(onnx.helper.get_node_attr_value(cast, "to"))


def _sort_and_prune(graph: GraphProto) -> None:
    """Put the nodes in running order, and drop the nodes and weights that no output needs."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: [makers[name] for name in reads_of(node) if name in makers] for index, node in enumerate(nodes)
    }
    needed, live = {value.name for value in graph.output}, []
    for index in reversed(list(TopologicalSorter(needs).static_order())):
        # ONNX Runtime 1.30 and older repeat a Cast, name and all, for each of its readers. Keep one.
        if any(name in needed and makers[name] == index for name in nodes[index].output):
            needed.update(reads_of(nodes[index]))
            live.append(nodes[index])
    graph.ClearField("node")
    graph.node.extend(reversed(live))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
