"""gRPC requests, good and bad, built with tritonclient's own messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2 as messages

from scripts.kserve.http_cases import ROW, TEXT, comparable, extremes
from scripts.kserve.models import NUMBERS

_CONTENTS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64"}


class Case(NamedTuple):
    method: str
    body: bytes


def call(method: str, **fields: Any) -> Case:
    return Case(method, getattr(messages, f"{method}Request")(**fields).SerializeToString())


def tensor(name: str = "a", datatype: str = "FP32", shape: Any = (1, 4), **more: Any) -> dict:
    return {"name": name, "datatype": datatype, "shape": shape, **more}


def infer(model: str, inputs: list, raw: Any = (), **more: Any) -> Case:
    return call("ModelInfer", model_name=model, inputs=inputs, raw_input_contents=raw, **more)


def pair(a: dict | None = None, raw: Any = (ROW, bytes(16)), **more: Any) -> Case:
    return infer("pair", [a or tensor(), tensor("b")], raw, **more)


def cases() -> Iterator[tuple[str, Case]]:
    for method in ("ServerLive", "ServerReady", "SystemSharedMemoryStatus"):
        yield method, call(method)
    for name, version in (("pair", ""), ("pair", "1"), ("pair", "2"), ("absent", "")):
        for method in ("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"):
            yield f"{method} {name}:{version}", call(method, name=name, version=version)
        yield (
            f"infer {name}:{version}",
            infer(name, [tensor(), tensor("b")], [ROW, ROW], model_version=version),
        )

    for datatype in NUMBERS:
        values = extremes(datatype)
        yield f"{datatype} raw", infer(datatype, [tensor("x", datatype, values.shape)], [values.tobytes()])
        if datatype not in ("FP16", "BF16"):
            field = _CONTENTS.get(datatype, "uint" if datatype[0] == "U" else "int")
            contents = {f"{field}_contents": values[0].tolist()}
            yield f"{datatype} contents", infer(datatype, [tensor("x", datatype, [1, 2], contents=contents)])
    strings = {"bytes_contents": ["né".encode(), b""]}
    yield "BYTES raw", infer("BYTES", [tensor("x", "BYTES", [2, 1])], [TEXT])
    yield "BYTES contents", infer("BYTES", [tensor("x", "BYTES", [2, 1], contents=strings)])
    yield "BYTES cut short", infer("BYTES", [tensor("x", "BYTES", [2, 1])], [TEXT[:6]])
    yield "INT8 given 300", infer("INT8", [tensor("x", "INT8", [1, 1], contents={"int_contents": [300]})])

    yield "id", pair(id="né-7")
    yield "one output", pair(outputs=[{"name": "gap"}])
    yield (
        "classification",
        pair(outputs=[{"name": "sum", "parameters": {"classification": {"int64_param": 2}}}]),
    )
    yield (
        "parameters",
        pair(parameters={"priority": {"uint64_param": 1}, "timeout": {"int64_param": 9_000_000}}),
    )
    yield "an unknown field", Case("ModelInfer", pair().body + b"\xf9\x07" + bytes(8))

    yield "empty", Case("ModelInfer", b"")
    yield "cut short", Case("ModelInfer", pair().body[:-3])
    yield "missing input", infer("pair", [tensor()], [ROW])
    yield "unknown input", pair(tensor("c"))
    yield "unknown output", pair(outputs=[{"name": "c"}])
    for datatype in ("INT32", "FP33"):
        yield f"datatype {datatype}", pair(tensor(datatype=datatype))
    for shape in ([4], [2, 2], [-1, 4], [2**62, 4]):
        yield f"shape {shape}", pair(tensor(shape=shape))
    yield "raw too short", pair(raw=[ROW[:8], ROW])
    yield "raw too long", pair(raw=[ROW * 2, ROW])
    yield "raw too few", pair(raw=[ROW])
    yield "raw too many", pair(raw=[ROW] * 3)
    yield "no data", pair(raw=[])
    yield "raw and contents", pair(tensor(contents={"fp32_contents": [1, 2, 3, 4]}))
    yield "too few contents", infer("FP32", [tensor("x", contents={"fp32_contents": [1]})])
    yield "contents of another type", infer("FP32", [tensor("x", contents={"int_contents": [1, 2, 3, 4]})])
    yield "timeout as text", pair(parameters={"timeout": {"string_param": "soon"}})
    region = {"shared_memory_region": {"string_param": "r"}, "shared_memory_byte_size": {"int64_param": 16}}
    yield "shared memory", pair(tensor(parameters=region), raw=[ROW])


def send(endpoint: str, case: Case) -> dict[str, Any]:
    with grpc.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            body = channel.unary_unary(f"/inference.GRPCInferenceService/{case.method}")(
                case.body, timeout=20
            )
        except grpc.RpcError as error:
            return {"status": error.code().name}
    response = getattr(messages, f"{case.method}Response").FromString(body)
    content = MessageToDict(response, preserving_proto_field_name=True)
    for output, raw in zip(content.get("outputs", ()), content.pop("raw_output_contents", ()), strict=False):
        output["raw"] = raw
    return {"status": "OK", **comparable(content)}
