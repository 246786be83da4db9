"""Tiny real ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

GRAPHS = {
    "affine": """(float[N,4] x) => (float[N,4] y) <float two = {2}, float one = {1}> {
        doubled = Mul(x, two)
        y = Add(doubled, one) }""",
    "wide": """(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Neg(x) }""",
    "mean": """(float[N,3,640,640] x) => (float[N,3] y) <int64[2] axes = {2, 3}> {
        y = ReduceMean<keepdims=0>(x, axes) }""",
    "fixed": """(float[4,3] x) => (float[4,3] y) { y = Relu(x) }""",
    "single": """(float[1,6] x) => (float[1,6] y, float[1,1] total) <int64[1] axes = {1}> {
        y = Neg(x)
        total = ReduceSum(x, axes) }""",
    "tokens": """(int64[N,L] ids, int32[N,L] mask) => (float[N,L] each, float[N] total)
        <int64[1] axes = {1}> {
        a = Cast<to=1>(ids)
        b = Cast<to=1>(mask)
        each = Mul(a, b)
        total = ReduceSum<keepdims=0>(each, axes) }""",
    "unmasked": """(float[N,L] x) => (float[N] y) <int64[1] axes = {1}> {
        y = ReduceMean<keepdims=0>(x, axes) }""",
    "rescale": """(float[N,4] x) => (float[N,4] y) <float ten = {10}, float scale = {255}> {
        top = ReduceMax<keepdims=0>(x)
        large = Greater(top, ten)
        scaled = Div(x, scale)
        y = Where(large, scaled, x) }""",
    "quantized": """(float[N,4] x) => (float[N,4] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(q, scale, zero) }""",
    "nonzero": """(float[N] x) => (int64[1,M] y) { y = NonZero(x) }""",
    "by_size": """(float[N,4] x) => (float[N,4] y) {
        rows = Shape<end=1>(x)
        count = Cast<to=1>(rows)
        y = Div(x, count) }""",
    "lookup": """(int64[N] index) => (float[N] y) <float[3] table = {10, 20, 30}> {
        y = Gather(table, index) }""",
    "types": """(bool[N,2] flag, float16[N,2] half, bfloat16[N,2] brain)
        => (bool[N,2] f, float16[N,2] h, bfloat16[N,2] b) {
        f = Not(flag)
        h = Neg(half)
        b = Identity(brain) }""",
}

SHAPES = {
    "wide": {"x": {"min": [1, 3, 1, 1], "opt": [2, 3, 64, 64], "max": [8, 3, 640, 640]}},
    "tokens": {"ids": {"min": [1, 1], "opt": [4, 16], "max": [8, 64]}},
    "unmasked": {"x": {"min": [1, 1], "opt": [4, 16], "max": [8, 64]}},
}


def save(folder, name, rename=None):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {name} {GRAPHS[name]}')
    for old, new in (rename or {}).items():
        for value in (*model.graph.input, *model.graph.output):
            value.name = new if value.name == old else value.name
        for names in (names for node in model.graph.node for names in (node.input, node.output)):
            names[:] = [new if used == old else used for used in names]
    path = folder / f"{name}{'-renamed' if rename else ''}.onnx"
    onnx.save(model, path)
    return path


def entry(folder, name, **settings):
    """The model's section of a config."""
    sizes = {"shapes": SHAPES[name]} if name in SHAPES else {"max_batch": 8}
    if name in ("fixed", "single"):
        sizes = {}
    return {"path": str(save(folder, name)), **sizes, **settings}


def reference(path, inputs):
    """The answer of ONNX Runtime alone."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def rows(count, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal((count, *(shape or (4,))), np.float32)
