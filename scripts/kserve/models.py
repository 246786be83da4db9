"""The same tiny models twice: as ONNX files for trtpool, and as Python models for Triton."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from scripts.benchmark.triton import TritonModel

MAX_BATCH = 32
NUMBERS = {
    "BOOL": np.bool_,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
    "BF16": ml_dtypes.bfloat16,
}

_ON_CPU = "instance_group { kind: KIND_CPU }"

_HOOKS = """
import numpy as np

def before(inputs):
    return {"x": inputs["x"].astype("U16").view(np.uint32)}

def after(outputs):
    return {"y": np.ascontiguousarray(outputs["y"]).view("U16")}
"""

_TRITON_SOURCE = """
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        return [utils.InferenceResponse(self.answer({t.name(): t for t in r.inputs()})) for r in requests]

    def answer(self, given):
        return [%s]
"""


def save_model(path: Path, nodes: list, inputs: dict, outputs: dict, dtype: type = np.float32) -> None:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = [
        [helper.make_tensor_value_info(n, kind, s) for n, s in side.items()] for side in (inputs, outputs)
    ]
    graph = helper.make_graph(nodes, path.stem, *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def for_trtpool(folder: Path) -> dict[str, dict]:
    """Writes the files, and returns the config's `models:`."""
    echo, rows = [helper.make_node("Identity", ["x"], ["y"])], ["batch", "n"]
    for datatype, dtype in NUMBERS.items():
        save_model(folder / f"{datatype}.onnx", echo, {"x": rows}, {"y": rows}, dtype)
    nodes = [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Sub", ["a", "b"], ["gap"])]
    four = ["batch", 4]
    save_model(folder / "pair.onnx", nodes, {"a": four, "b": four}, {"sum": four, "gap": four})
    (folder / "text_hooks.py").write_text(_HOOKS)
    models = {name: {"path": f"{name}.onnx", "max_batch": MAX_BATCH} for name in [*NUMBERS, "pair"]}
    return models | {
        "BYTES": {"path": "UINT32.onnx", "before": "text_hooks:before", "after": "text_hooks:after"}
    }


def triton_model(
    answer: str, datatype: str, inputs: dict, outputs: dict, settings: str = _ON_CPU
) -> TritonModel:
    kind = "STRING" if datatype == "BYTES" else datatype
    lines = [f"max_batch_size: {MAX_BATCH}", settings]
    for side, tensors in (("input", inputs), ("output", outputs)):
        lines += [
            f'{side} {{ name: "{n}" data_type: TYPE_{kind} dims: {dims} }}' for n, dims in tensors.items()
        ]
    return TritonModel("\n".join(lines), _TRITON_SOURCE % answer)


def for_triton() -> dict[str, TritonModel]:
    echoes = dict.fromkeys([*NUMBERS, "BYTES"], "utils.Tensor('y', given['x'].as_numpy())")
    echoes["BF16"] = "utils.Tensor.from_dlpack('y', given['x'].to_dlpack())"  # NumPy has no such type
    models = {kind: triton_model(echo, kind, {"x": [-1]}, {"y": [-1]}) for kind, echo in echoes.items()}
    pair = ", ".join(
        f"utils.Tensor('{name}', given['a'].as_numpy() {sign} given['b'].as_numpy())"
        for name, sign in (("sum", "+"), ("gap", "-"))
    )
    return models | {"pair": triton_model(pair, "FP32", {"a": [4], "b": [4]}, {"sum": [4], "gap": [4]})}
