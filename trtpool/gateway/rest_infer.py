"""Inference over HTTP: JSON, JSON followed by binary tensors, or a bare file or tensor."""

import codecs
import math
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from trtpool.errors import InputError
from trtpool.gateway import codec
from trtpool.gateway.body import Body, header_number
from trtpool.gateway.describe import VERSION, Json
from trtpool.gateway.inference import Inference, Output, refuse_shared_memory
from trtpool.gateway.service import Service
from trtpool.spec import ModelSpec
from trtpool.tensors import MAX_TENSORS, Array, Tensors

JSON_LENGTH = "Inference-Header-Content-Length"
STREAM_FROM = 1 << 16
"""Tensors of this many bytes are received straight into the pool's memory."""


class _Tensor(TypedDict):
    name: str
    parameters: NotRequired[dict[str, Any] | None]


class _Input(_Tensor):
    datatype: str
    shape: Annotated[list[int], Field(fail_fast=True)]
    data: NotRequired[list[Any]]


class Header(TypedDict):
    inputs: Annotated[list[_Input], Field(max_length=MAX_TENSORS)]
    outputs: NotRequired[Annotated[list[_Tensor], Field(max_length=MAX_TENSORS)] | None]
    parameters: NotRequired[dict[str, Any] | None]
    id: NotRequired[str | None]


_HEADER = TypeAdapter(Header)


async def decode(
    service: Service, model: ModelSpec, headers: Mapping[str, str], body: Body
) -> tuple[Header, Inference, Tensors]:
    json_length = header_number(headers, JSON_LENGTH)
    start = await body.read(json_length or None)
    text = start.removeprefix(codecs.BOM_UTF8)
    # curl labels a file and JSON alike, but no picture format starts with a brace.
    if json_length == 0 or (model.takes_pictures and not json_length and text[:64].lstrip()[:1] != b"{"):
        if headers.get("Content-Type", "").startswith("multipart/"):
            raise InputError("send the file as the whole body, not in a form: curl --data-binary @photo.jpg")
        return _bare(model, start, binary_answer=json_length == 0)

    header = _parse(text)
    inputs = [codec.Input(item["name"], item["datatype"], tuple(item["shape"])) for item in header["inputs"]]
    outputs = {item["name"]: item.get("parameters") or {} for item in header.get("outputs") or ()}
    request = Inference(model, inputs, outputs, header.get("parameters") or {})
    tensors = {}
    for tensor, item in zip(inputs, header["inputs"], strict=True):
        tensors[tensor.name] = await _read_tensor(service, tensor, item, body)
    if not await body.at_end():
        raise InputError("the body is longer than its JSON and each binary_data_size add up to")
    return header, request, tensors


def encode(header: Header, model: ModelSpec, outputs: list[Output]) -> tuple[bytes, list[bytes | memoryview]]:
    """The answer's JSON, and the binary tensors that follow it."""
    all_binary = (header.get("parameters") or {}).get("binary_data_output", False)
    settings = {item["name"]: item.get("parameters") or {} for item in header.get("outputs") or ()}
    described, binary = [], []
    for name, datatype, array in outputs:
        item: Json = {"name": name, "datatype": datatype, "shape": array.shape}
        if settings.get(name, {}).get("binary_data", all_binary):
            binary.append(codec.to_bytes(array))
            item["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            item["data"] = codec.to_values(array)
        described.append(item)
    answer = {"model_name": model.name, "model_version": VERSION, "outputs": described}
    if request_id := header.get("id"):
        answer["id"] = request_id
    return to_json(answer), binary


def _parse(text: bytes) -> Header:
    try:
        return _HEADER.validate_json(text, strict=True)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        place = ".".join(map(str, error["loc"])) or "the body"
        raise InputError(f"this is not an inference request: {place}: {error['msg']}") from None


async def _read_tensor(service: Service, tensor: codec.Input, item: _Input, body: Body) -> Array:
    parameters = item.get("parameters") or {}
    refuse_shared_memory(parameters)
    size = parameters.get("binary_data_size")
    if size is None and "data" in item:
        return tensor.from_values(item["data"])
    if type(size) is not int or size < 0 or "data" in item:
        raise InputError(f"{tensor} needs either `data` or the parameter binary_data_size")
    tensor.check_size(size)
    if size < STREAM_FROM or tensor.datatype == codec.BYTES:
        return tensor.from_bytes(await body.read(size))
    body.expect(size)
    return await service.receive(tensor, body.read_into)


def _bare(model: ModelSpec, data: bytes, binary_answer: bool) -> tuple[Header, Inference, Tensors]:
    """The whole body is the model's one input: a picture's file, or a tensor as in Triton's raw request."""
    if len(model.inputs) != 1:
        raise InputError(f"a body without JSON needs a model with one input, unlike {model.name!r}")
    (spec,) = model.inputs
    tensor = codec.Input(spec.name, codec.datatype_of(spec.dtype), (1,))
    if tensor.datatype == codec.BYTES:
        array = tensor.from_values([data])
    else:
        shape = (1, *spec.shape[1:]) if model.merge else spec.shape
        if shape.count(-1) > 1:
            raise InputError(f"the shape of {spec.name!r} cannot be told from its size; state it in JSON")
        free = len(data) // (tensor.dtype.itemsize * abs(math.prod(shape)) or 1)
        tensor = codec.Input(spec.name, tensor.datatype, tuple(free if n < 0 else n for n in shape))
        array = tensor.from_bytes(data)
    header: Header = {"inputs": [], "parameters": {"binary_data_output": binary_answer}}
    return header, Inference(model, [tensor], {}, {}), {spec.name: array}
