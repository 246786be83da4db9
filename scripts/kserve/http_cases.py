"""HTTP requests, good and bad, and a server's replies to them in a form that can be compared."""

import gzip
import http.client
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from scripts.kserve.models import NUMBERS

JSON_LENGTH = "Inference-Header-Content-Length"
ROW = np.array([1, 4, 2, 3], np.float32).tobytes()
TEXT = b"\x03\0\0\0n\xc3\xa9\0\0\0\0"


class Case(NamedTuple):
    path: str
    body: bytes | None = None
    headers: Mapping[str, str] = {}


def extremes(datatype: str) -> np.ndarray:
    dtype = np.dtype(NUMBERS[datatype])
    values = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [0, -1.5]
    return np.array([values], dtype)


def tensor(
    name: str = "a", datatype: Any = "FP32", shape: Any = (1, 4), size: Any = None, **more: Any
) -> dict:
    content = {"data": [1, 4, 2, 3]} if size is None else {"parameters": {"binary_data_size": size}}
    return {"name": name, "datatype": datatype, "shape": shape, **content, **more}


def infer(model: str, inputs: list, binary: bytes | None = None, **more: Any) -> Case:
    text = json.dumps({"inputs": inputs, **more}).encode()
    headers = {} if binary is None else {JSON_LENGTH: str(len(text))}
    return Case(f"/v2/models/{model}/infer", text + (binary or b""), headers)


def pair(a: dict | None = None, binary: bytes | None = None, **more: Any) -> Case:
    return infer("pair", [a or tensor(), tensor("b", data=[1, 1, 1, 1])], binary, **more)


def echo(datatype: str, data: list) -> Case:
    return infer(datatype, [tensor("x", datatype, [1, len(data)], data=data)])


def cases() -> Iterator[tuple[str, Case]]:
    for path in ("health/live", "health/ready", "nothing", "models/pair/infer", "models/pair/nothing"):
        yield f"GET {path}", Case(f"/v2/{path}")
    for model in ("pair", "pair/versions/1", "pair/versions/2", "absent"):
        for action in ("", "/ready", "/config", "/stats"):
            yield f"GET {model}{action}", Case(f"/v2/models/{model}{action}")
        yield f"infer {model}", pair()._replace(path=f"/v2/models/{model}/infer")
    yield "POST metadata", Case("/v2/models/pair", b"{}")

    in_binary = {"parameters": {"binary_data_output": True}}
    for datatype in NUMBERS:
        values = extremes(datatype)
        described = [tensor("x", datatype, values.shape, values.nbytes)]
        yield f"{datatype} binary", infer(datatype, described, values.tobytes(), **in_binary)
        yield f"{datatype} JSON", echo(datatype, values[0].tolist())
    yield "BYTES binary", infer("BYTES", [tensor("x", "BYTES", [2, 1], len(TEXT))], TEXT, **in_binary)
    yield "BYTES JSON", infer("BYTES", [tensor("x", "BYTES", [2, 1], data=["né", ""])])
    yield "BYTES cut short", infer("BYTES", [tensor("x", "BYTES", [2, 1], 6)], TEXT[:6])
    yield "BYTES too many", infer("BYTES", [tensor("x", "BYTES", [1, 1], len(TEXT))], TEXT)
    for datatype, value in [
        *[("INT32", 1.5), ("INT32", "1"), ("INT32", 2**40), ("INT8", 300), ("UINT8", -1), ("BOOL", 1)],
        *[("FP32", "1"), ("FP32", None), ("FP32", True), ("FP32", float("nan")), ("BYTES", 1)],
    ]:
        yield f"{datatype} given {value!r}", echo(datatype, [value])

    yield "id", pair(id="né-7")
    yield "nested data", pair(tensor(data=[[1, 4, 2, 3]]))
    yield "inputs in another order", infer("pair", [tensor("b"), tensor("a", data=[0, 0, 0, 0])])
    yield "binary and JSON inputs", pair(tensor(size=16), ROW)
    yield "one output", pair(outputs=[{"name": "gap"}])
    yield "no outputs named", pair(outputs=[])
    yield (
        "one output binary",
        pair(outputs=[{"name": "gap", "parameters": {"binary_data": True}}, {"name": "sum"}]),
    )
    yield "classification", pair(outputs=[{"name": "sum", "parameters": {"classification": 2}}])
    yield "classification of all", pair(outputs=[{"name": "sum", "parameters": {"classification": 9}}])
    yield "parameters", pair(parameters={"priority": 1, "timeout": 9_000_000, "mine": "x"})
    yield "unknown key", pair(note="x")
    yield "gzip", Case(pair().path, gzip.compress(pair().body), {"Content-Encoding": "gzip"})
    yield "deflate", Case(pair().path, zlib.compress(pair().body), {"Content-Encoding": "deflate"})
    yield "raw tensor", Case("/v2/models/FP32/infer", ROW, {JSON_LENGTH: "0"})
    yield "more rows than max_batch", infer("FP32", [tensor("x", shape=[33, 1], data=[0] * 33)])
    yield "no rows", infer("FP32", [tensor("x", shape=[0, 4], data=[])])

    for name, body in {"empty": b"", "not JSON": b"hello", "a list": b"[]", "no inputs": b"{}"}.items():
        yield f"body: {name}", Case(pair().path, body)
    yield "not gzip", pair()._replace(headers={"Content-Encoding": "gzip"})
    yield "missing input", infer("pair", [tensor()])
    yield "extra input", infer("pair", [tensor(), tensor("b"), tensor("c")])
    yield "input twice", infer("pair", [tensor(), tensor(), tensor("b")])
    yield "unknown input", pair(tensor("c"))
    yield "unknown output", pair(outputs=[{"name": "c"}])
    for datatype in ("FP64", "FP33", "fp32", 7):
        yield f"datatype {datatype}", pair(tensor(datatype=datatype))
    for shape in ([4], [2, 2], [1, 5], [-1, 4], [1, 4, 1], [1.5, 4], "1,4", [2**62, 4]):
        yield f"shape {shape}", pair(tensor(shape=shape))
    yield "rows differ", pair(tensor(shape=[2, 4], data=[0] * 8))
    yield "too few values", pair(tensor(data=[1]))
    yield "too many values", pair(tensor(data=[1] * 5))
    yield "no data", pair({"name": "a", "datatype": "FP32", "shape": [1, 4]})
    yield "binary too short", pair(tensor(size=16), ROW[:8])
    yield "binary too long", pair(tensor(size=16), ROW * 2)
    for size in (8, -1, "16"):
        yield f"binary_data_size {size!r}", pair(tensor(size=size), ROW[:8] if size == 8 else ROW)
    for length in ("9999", "-1", "many"):
        yield f"JSON length {length}", pair()._replace(headers={JSON_LENGTH: length})
    yield "raw tensor for two inputs", Case(pair().path, ROW, {JSON_LENGTH: "0"})
    yield "timeout as text", pair(parameters={"timeout": "soon"})
    yield "negative priority", pair(parameters={"priority": -1})
    region = {"shared_memory_region": "r", "shared_memory_byte_size": 16}
    yield "shared memory", pair({"name": "a", "datatype": "FP32", "shape": [1, 4], "parameters": region})
    yield "load a model", Case("/v2/repository/models/pair/load", b"{}")


def send(endpoint: str, case: Case) -> dict[str, Any]:
    """The status and the content. Errors are worded differently, so only their status counts."""
    with closing(http.client.HTTPConnection(endpoint, timeout=20)) as connection:
        connection.request("GET" if case.body is None else "POST", case.path, case.body, case.headers)
        response = connection.getresponse()
        body = response.read()
    if response.status != 200 or not body:
        return {"status": response.status}
    length = int(response.getheader(JSON_LENGTH, len(body)))
    content, binary = json.loads(body[:length], parse_constant=str), body[length:]
    for output in content.get("outputs", ()):
        if size := output.pop("parameters", {}).get("binary_data_size"):
            output["binary"], binary = binary[:size].hex(), binary[size:]
    return {"status": 200, **comparable(content)}


def comparable(content: dict[str, Any]) -> dict[str, Any]:
    """Without what depends on the backend or on earlier traffic."""
    if "model_stats" in content:
        (stats,) = content["model_stats"]
        return {"name": stats["name"], "version": stats["version"]}
    if config := content.get("config", content if "max_batch_size" in content else None):
        tensors = [[t["name"], t["data_type"], t["dims"]] for t in config["input"] + config["output"]]
        return {
            "name": config["name"],
            "max_batch_size": config["max_batch_size"],
            "tensors": sorted(tensors),
        }
    for side in content.keys() & {"inputs", "outputs"}:
        content[side].sort(key=lambda item: item["name"])
    return {key: value for key, value in content.items() if key not in ("platform", "parameters")}
