"""Inference over gRPC.

Protobuf would copy each raw tensor twice to parse it, and twice more to serialize it. So the raw tensors
are cut out of the message, and appended to the answer, here; protobuf handles the few bytes that are left.
"""

from typing import Any

from google.protobuf.message import DecodeError

from trtpool.errors import InputError
from trtpool.gateway import codec
from trtpool.gateway.describe import VERSION
from trtpool.gateway.inference import Inference, Parameters, refuse_shared_memory
from trtpool.gateway.messages import CLASSES
from trtpool.gateway.refusals import TooLargeError
from trtpool.gateway.service import Service
from trtpool.tensors import MAX_TENSORS, Array

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_RAW_INPUT, _RAW_OUTPUT = 7 << 3 | _SIZED, 6 << 3 | _SIZED
_MAX_FIELDS = 4 * MAX_TENSORS
_CONTENTS = {
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
    **{f"{kind}{bits}": f"{kind.lower()}_contents" for kind in ("INT", "UINT") for bits in (8, 16, 32)},
}


def parse(kind: str, data: bytes) -> Any:
    try:
        return CLASSES[kind].FromString(data)
    except DecodeError:
        raise InputError("the request is not the protobuf message that this method takes") from None


def split(data: bytes) -> tuple[Any, list[memoryview]]:
    """A ModelInferRequest, and views of its raw_input_contents."""
    view, others, raw = memoryview(data), [], []
    position = 0
    for _ in range(_MAX_FIELDS):
        if position >= len(data):
            break
        tag, start = _read_varint(data, position)
        wire_type = tag & 7
        if wire_type in (_SIZED, _VARINT):
            number, start = _read_varint(data, start)
            end = start + number if wire_type == _SIZED else start
        else:
            end = start + (8 if wire_type == _FIXED_64 else 4)
        if tag == _RAW_INPUT and end <= len(data):
            raw.append(view[start:end])
        else:
            others.append(view[position:end])  # protobuf finds whatever is wrong with these
        position = end
    else:
        raise TooLargeError(f"the request has more than {_MAX_FIELDS} tensors and parameters")
    return parse("Request", b"".join(others)), raw


async def infer(service: Service, message: Any, raw: list[memoryview], size: int) -> bytes:
    """The serialized ModelInferResponse."""
    model = await service.model(message.model_name, message.model_version)
    inputs = []
    for item in message.inputs:
        refuse_shared_memory(_parameters(item))
        if raw and item.HasField("contents"):
            raise InputError(f"input {item.name!r} has `contents`, but the request has raw_input_contents")
        inputs.append(codec.Input(item.name, item.datatype, tuple(item.shape[:])))
    outputs = {item.name: _parameters(item) for item in message.outputs}
    request = Inference(model, inputs, outputs, _parameters(message))

    if not raw:
        tensors = {t.name: _from_contents(t, item) for t, item in zip(inputs, message.inputs, strict=True)}
    elif len(raw) == len(inputs):
        tensors = {tensor.name: tensor.from_bytes(data) for tensor, data in zip(inputs, raw, strict=True)}
    else:
        raise InputError(f"the request has {len(inputs)} inputs, but {len(raw)} raw_input_contents")

    response = CLASSES["Response"](model_name=model.name, model_version=VERSION, id=message.id)
    parts: list[bytes | memoryview] = []
    for name, datatype, array in await service.infer(request, tensors, size):
        response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        data = codec.to_bytes(array)
        parts += _varint(_RAW_OUTPUT), _varint(len(data)), data
    return b"".join([response.SerializeToString(), *parts])


def _from_contents(tensor: codec.Input, item: Any) -> Array:
    field = _CONTENTS.get(tensor.datatype)
    if field is None or any(given.name != field for given, _ in item.contents.ListFields()):
        raise InputError(f"{tensor} must come in {f'{field} or ' if field else ''}raw_input_contents")
    return tensor.from_values(getattr(item.contents, field)[:])


def _parameters(message: Any) -> Parameters:
    # A parameter that is 0, false or "" has no field set, and means the same as one that is absent.
    return {entry.key: value for entry in message.parameters for _, value in entry.value.ListFields()}


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise InputError("the request is not a ModelInferRequest")


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
