"""Tiny ONNX models, written in ONNX's text syntax."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

DOUBLE = "(float[n,4] x) => (float[n,4] y) { y = Add(x, x) }"
NONZERO = "(float[n] x) => (int64[1,found] y) { y = NonZero(x) }"
FILL = """(float[1] x, int64[2] size) => (float[h,w] y) { y = Expand(x, size) }"""
FILL_SIZES = {"size": {"min": [1, 1], "opt": [2, 3], "max": [8, 8]}}
LAYER_NORM = """(float[n,64] x) => (float[n,64] y) <float two = {2}, float eps = {1e-12}> {
    mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    squared = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squared)
    padded = Add(variance, eps)
    deviation = Sqrt(padded)
    normal = Div(centred, deviation)
    y = Mul(normal, two)
}"""
OVERFLOWS = """(float[n,4] x) => (float[n,4] y) <float gain = {1000}> {
    [first] large = Mul(x, gain)
    [second] huge = Mul(large, gain)
    [third] y = Div(huge, gain)
}"""


def write(path: Path, text: str, opset: int = 17, external: bool = False, **weights: np.ndarray) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    onnx.save(model, path, save_as_external_data=external, location=f"{path.stem}.weights")
    return path


def write_mlp(path: Path, seed: int = 0, external: bool = False) -> Path:
    first, second = np.random.default_rng(seed).normal(size=(2, 256, 256)).astype(np.float32) / 16
    text = "(float[n,256] x) => (float[n,256] y) { a = MatMul(x, first) b = Relu(a) y = MatMul(b, second) }"
    return write(path, text, external=external, first=first, second=second)


def write_convnet(path: Path) -> Path:
    kernel = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype(np.float32)
    text = "(float[n,3,16,16] x) => (float[n,16,14,14] y) { a = Conv(x, kernel) y = Relu(a) }"
    return write(path, text, kernel=kernel)


def near_300(rows: int) -> np.ndarray:
    """Rows whose squares overflow FP16, and rows whose spread FP16 would round away."""
    noise = np.random.default_rng(0).normal(size=(rows, 64))
    return np.where(np.arange(rows)[:, None] % 2, 300 + noise, 300 * np.sign(noise) + noise).astype(
        np.float32
    )


def layer_norm(x: np.ndarray) -> np.ndarray:
    return 2 * (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
