"""Read ONNX files and walk their graphs."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
from onnx.external_data_helper import ExternalDataInfo

from trtpool.errors import EngineError, InputError
from trtpool.spec import TensorSpec
from trtpool.tensors import dtype_of

_SMALL_TENSOR = 1024
"""Elements. Shapes and axes are smaller than this; anything larger is taken for weights."""


def load(path: Path) -> ModelProto:
    """The model with its weights, ready to be rewritten: no functions, types inferred, every node named."""
    model = _inlined(_parse(path))
    inputs = inputs_of(model)
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # Before 4, the weights had to be listed as inputs.
    _plain_constants(model.graph)
    names = set()
    for number, node in enumerate(node for graph in graphs_in(model.graph) for node in graph.node):
        if not node.name or node.name in names:
            node.name = f"{node.name or node.op_type}_{number}_"
        names.add(node.name)
    model = with_shapes(model)  # Before the external weights come in: inference stops at 2 GiB.
    try:
        onnx.load_external_data_for_model(model, str(_follow_links(model, path)))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise EngineError(f"cannot read the external weights of {path}: {error}") from None
    return model


def _plain_constants(graph: GraphProto) -> None:
    """ONNX Runtime's converters know a constant only as a tensor, and an output only as a node's."""
    for node in (node for body in graphs_in(graph) for node in body.node if node.op_type == "Constant"):
        for number in (a for a in node.attribute if a.name in ("value_float", "value_floats")):
            tensor = onnx.numpy_helper.from_array(
                np.array(onnx.helper.get_attribute_value(number), np.float32)
            )
            number.CopyFrom(onnx.helper.make_attribute("value", tensor))
    outputs = {value.name for value in graph.output}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in outputs):
        output, tensor.name = tensor.name, f"{tensor.name}_constant"
        graph.node.insert(0, onnx.helper.make_node("Identity", [tensor.name], [output]))


def _follow_links(model: ModelProto, path: Path) -> Path:
    """The folder to read the weights from.

    Hugging Face's cache links a model and its weights into one folder, and ONNX follows no links.
    Weights that lie anywhere else are left for ONNX to judge.
    """
    home = path.resolve().parent
    real = {name: (path.parent / name).resolve() for name in weight_files_of(model)}
    if not all(file.is_relative_to(home) for file in real.values()):
        return path.parent
    for entry in (entry for tensor in tensors_of(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(real[entry.value].relative_to(home))
    return home


def save(model: ModelProto, path: Path) -> None:
    """The weights go in a file of their own, as an ONNX file holds only 2 GiB. `model` loses them."""
    onnx.save(
        model,
        path,
        save_as_external_data=True,
        location=f"{path.name}.data",
        size_threshold=8 * _SMALL_TENSOR,
    )


def load_outline(path: Path) -> ModelProto:
    """The model without its weights, which makes it cheap to infer shapes on."""
    model = _parse(path)
    for tensor in tensors_of(model):
        if math.prod(tensor.dims) > _SMALL_TENSOR:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    return _inlined(model)


def _inlined(model: ModelProto) -> ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def with_shapes(model: ModelProto) -> ModelProto:
    """The model with every type and shape that can be inferred."""
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except onnx.shape_inference.InferenceError:
        return model  # The backend's own parser words a broken model better.


def external_files(path: Path) -> list[str]:
    """The files that hold the model's weights, relative to its folder."""
    return weight_files_of(_parse(path))


def weight_files_of(model: ModelProto) -> list[str]:
    entries = (entry for tensor in tensors_of(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _parse(path: Path) -> ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise EngineError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model = ModelProto()
    if not model.graph.output:
        raise EngineError(
            f"{path} is not an ONNX model, or is cut short. `trtpool export` converts PyTorch models; "
            "a TensorRT engine must be named .plan, .engine or .trt"
        )
    for tensor in tensors_of(model):
        if tensor.external_data:
            _check_weights(tensor, path)
    return model


def _check_weights(tensor: TensorProto, path: Path) -> None:
    """TensorRT would build an engine from a file that is cut short."""
    try:
        place = ExternalDataInfo(tensor)
        width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except (KeyError, ValueError) as error:
        raise EngineError(f"{path} describes the weights {tensor.name!r} wrongly: {error}") from None
    file = path.parent / place.location
    if not file.is_file():
        raise EngineError(f"{path} keeps its weights in {place.location}, which must lie beside it")
    # NumPy gives a whole byte to the types that ONNX packs several to a byte.
    length = place.length or (math.prod(tensor.dims) * width if width > 1 else 0)
    if file.stat().st_size < (place.offset or 0) + length:
        raise EngineError(f"{file}, which holds the weights of {path.name}, is cut short; copy it again")


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads_of(node: NodeProto) -> list[str]:
    """The node's inputs, and whatever its branches or loop body read."""
    bodies = subgraphs_of(node)
    inner = [name for body in bodies for step in body.node for name in reads_of(step)]
    return [*filter(None, node.input), *inner, *(value.name for body in bodies for value in body.output)]


def is_plugin(node: NodeProto) -> bool:
    """Whether the operator is none of ONNX's own."""
    return not onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the bodies of its branches and loops at any depth."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph)


def tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    """Every initializer and constant."""
    for graph in graphs_in(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def inputs_of(model: ModelProto) -> list[ValueInfoProto]:
    """The inputs that a caller gives. Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def outputs_of(outline: ModelProto) -> list[ValueInfoProto]:
    """The outputs, with shapes inferred where the file states none."""
    if not all(value.type.tensor_type.HasField("shape") for value in outline.graph.output):
        outline = with_shapes(outline)
    return list(outline.graph.output)


def spec_of(value: ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    try:
        dtype = dtype_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
    except (KeyError, InputError):
        kind = (
            TensorProto.DataType.Name(tensor.elem_type)
            if tensor.elem_type
            else value.type.WhichOneof("value")
        )
        raise EngineError(
            f"{value.name!r} has the type {kind}, but inputs and outputs must be tensors of numbers or bool"
        ) from None
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    # Some converters call every unknown dimension "?" or "None", without meaning that they are equal.
    dims = tuple("" if dim.dim_param in ("?", "None", "-1") else dim.dim_param for dim in tensor.shape.dim)
    return TensorSpec(value.name, dtype.name, shape, dims)
