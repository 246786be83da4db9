"""ONNX's reference evaluator computes FP16 in FP16, so it shows overflows that ONNX Runtime hides."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from PIL import Image

from tests.build import graphs
from trtpool.backends.base import run
from trtpool.backends.onnxruntime import OnnxEngine
from trtpool.build import accuracy, fp16, int8, onnx_file, shapes
from trtpool.build.compiler import Network
from trtpool.build.graph import describe
from trtpool.build.samples import Samples
from trtpool.config.model import ModelConfig
from trtpool.errors import BuildError, ConfigError

RNG = np.random.default_rng(0)


def halved(path, *keep):
    """The converted model, once ONNX's checker and TensorRT's parser have both accepted it."""
    model = fp16.to_fp16(onnx_file.load(path), keep)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, converted := path.with_name("half.onnx"))
    Network(converted, ModelConfig(path=converted))
    return model


def evaluate(model, x):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


def type_of(model, op):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    return {types[node.output[0]] for node in graph.node if node.op_type == op}


def test_the_layers_become_fp16_and_the_interface_does_not(here):
    path = graphs.write_mlp(here / "m.onnx", external=True)
    model, x = halved(path), RNG.random((2, 256), np.float32)
    assert type_of(model, "MatMul") == {TensorProto.FLOAT16}
    assert {tensor.data_type for tensor in model.graph.initializer} == {TensorProto.FLOAT16}
    assert evaluate(model, x).dtype == np.float32
    assert 0 < accuracy.error_of(evaluate(model, x), evaluate(onnx.load(path), x)) < 0.005


def test_layer_norm_spelt_out_survives_values_near_300(here):
    model, x = halved(graphs.write(here / "m.onnx", graphs.LAYER_NORM)), graphs.near_300(4)
    np.testing.assert_allclose(evaluate(model, x), graphs.layer_norm(x), atol=0.01)
    assert type_of(model, "Mul") == {TensorProto.FLOAT16}


FRAGILE = {
    "rms norm": """<float one = {1}> {
        s = Mul(x, x) m = ReduceMean<axes = [1]>(s) r = Sqrt(m) i = Div(one, r) y = Mul(x, i) }""",
    "l2 norm of zeros": """<float eps = {1e-12}> {
        z = Sub(x, x) l = ReduceL2<axes = [1]>(z) c = Max(l, eps) y = Div(z, c) }""",
    "softmax": """<int64[1] a = {1}, float k = {0.0625}> {
        t = Mul(x, k) e = Exp(t) s = ReduceSum(e, a) y = Div(e, s) }""",
    "large constant": "<float big = {100000}> { y = Div(x, big) }",
    "sizes": """<float half = {0.5}> {
        s = Shape(x) f = Cast<to = 1>(s) h = Mul(f, half) w = Add(h, h)
        i = Cast<to = 7>(w) r = Reshape(x, i) y = Relu(r) }""",
    "mask of every position": """<float lowest = {-3.4e38}, float zero = {0}, float low = {-64}> {
        hide = Greater(x, zero) bias = Where(hide, lowest, zero)
        scores = Min(x, low) s = Add(scores, bias) y = Softmax(s) }""",
    "branch": """<bool yes = {1}, float two = {2}> {
        a = Mul(x, two)
        y = If(yes) <then_branch = t () => (float[n,4099] p) { p = Div(a, two) },
                     else_branch = e () => (float[n,4099] q) { q = Neg(x) }> }""",
    "constants written as numbers": """{
        a = Constant<value_float = 0.5>() b = Constant<value_floats = [3.0]>()
        c = Mul(x, a) y = Add(c, b) }""",
    "default zeros": "{ s = Shape(x) z = ConstantOfShape(s) y = Add(x, z) }",
    "resize": "<float[2] scales = {1, 1}> { r = Relu(x) y = Resize(r, , scales) }",
}


@pytest.mark.parametrize("case", FRAGILE)
def test_awkward_graphs_keep_their_answers(here, case):
    path = graphs.write(here / "m.onnx", "(float[n,4099] x) => (float[n,4099] y)" + FRAGILE[case])
    x = np.round(RNG.uniform(280, 320, (2, 4099))).astype(np.float32)
    assert accuracy.error_of(evaluate(halved(path), x), evaluate(onnx.load(path), x)) < 0.005


def test_an_output_that_feeds_another(here):
    text = "(float[n,4] x) => (float[n,4] y, float[n,4] z) { y = Exp(x) z = Relu(y) }"
    x = RNG.random((2, 4), np.float32)
    y, z = ReferenceEvaluator(halved(graphs.write(here / "m.onnx", text))).run(None, {"x": x})
    np.testing.assert_allclose([y, z], [np.exp(x)] * 2, rtol=2e-3)


def test_an_output_that_is_a_weight(here):
    text, w = "(float[n,4] x) => (float[n,4] y, float[4,4] w) { y = MatMul(x, w) }", RNG.random((4, 4), "f")
    x = RNG.random((2, 4), np.float32)
    y, same = ReferenceEvaluator(halved(graphs.write(here / "m.onnx", text, w=w))).run(None, {"x": x})
    np.testing.assert_allclose(np.vstack([y, same]), np.vstack([x @ w, w]), rtol=2e-3)


def test_int8_of_an_old_file_that_lists_its_weights_as_inputs(here):
    text, w = "(float[n,4] x, float[4,4] w) => (float[n,4] y) { y = MatMul(x, w) }", RNG.random((4, 4), "f")
    old = onnx.load(graphs.write(here / "m.onnx", text, opset=9, w=w))
    old.ir_version = 3
    onnx.save(old, here / "m.onnx")
    x = RNG.random((16, 4), np.float32)
    int8.write_int8(onnx_file.load(here / "m.onnx"), [{"x": x}], (), here / "int8.onnx")
    assert accuracy.error_of(run(OnnxEngine(here / "int8.onnx").open_lane(), {"x": x})["y"], x @ w) < 0.02


def test_keep_fp32_cures_an_overflow_that_no_rule_foresees(here):
    path, x = graphs.write(here / "m.onnx", graphs.OVERFLOWS), np.ones((1, 4), np.float32)
    assert np.isinf(evaluate(halved(path), x)).all()
    assert (evaluate(halved(path, "sec*", "Div"), x) == 1000).all()
    with pytest.raises(ConfigError, match="'fourth' is neither"):
        halved(path, "fourth")


def test_int8_is_symmetric_per_channel_and_close(here):
    path, calibration = graphs.write_convnet(here / "m.onnx"), RNG.normal(size=(4, 8, 3, 16, 16)).astype("f")
    int8.write_int8(onnx_file.load(path), [{"x": batch} for batch in calibration], (), here / "int8.onnx")
    model = onnx.load(here / "int8.onnx")
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    pairs = [node.input for node in model.graph.node if node.op_type == "DequantizeLinear"]
    assert sorted(weights[scale].size for _, scale, _ in pairs) == [1, 16]
    assert all(weights[zero].dtype == np.int8 and not weights[zero].any() for *_, zero in pairs)


def test_int8_spares_the_one_layer_that_it_would_ruin(here):
    """Layer 4 magnifies one channel and layer 5 undoes that, so one scale cannot suit the input of 5."""
    rng = np.random.default_rng(0)
    weights = {f"w{n}": np.linalg.qr(rng.normal(size=(32, 32)))[0].astype("f") for n in range(12)}
    weights["w4"][:, 0] *= 500
    weights["w5"][0] /= 500
    layers = " ".join(f"[layer{n}] x{n + 1} = MatMul(x{n}, w{n})" for n in range(12)).replace("x0", "x")
    path = graphs.write(here / "m.onnx", f"(float[n,32] x) => (float[n,32] x12) {{ {layers} }}", **weights)
    x = rng.normal(size=(64, 32)).astype("f")
    assert int8.write_int8(onnx_file.load(path), [{"x": x}], (), here / "int8.onnx") == ["layer5"]
    model = onnx.load(here / "int8.onnx")
    floats = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    assert floats & set(weights) == {"w5"}
    [y] = run(OnnxEngine(here / "int8.onnx").open_lane(), {"x": x}).values()
    assert accuracy.error_of(y, evaluate(onnx.load(path), x)) < 0.06


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, 1.0], [np.nan, 1.0], 0),
        ([np.inf, 1.0], [1.0, 1.0], np.nan),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_the_error_measure(actual, expected, error):
    np.testing.assert_allclose(accuracy.error_of(np.array(actual), np.array(expected)), error)


def test_nan_in_any_batch_fails_whatever_the_tolerance():
    ones = {"y": np.ones(2)}
    errors = accuracy.worst_errors([ones, {"y": np.array([1, np.nan])}, ones], [ones] * 3)
    with pytest.raises(BuildError, match="'y' has NaN"):
        accuracy.require(accuracy.Accuracy(errors, 1e9, "samples", engine_ran=True), "m.onnx", "fp16")


def batches(path, **options):
    config = ModelConfig(path=path, **options)
    inputs = describe(config).inputs
    return [batch["x"] for batch in Samples(config, inputs, shapes.profile(inputs, config))]


def test_samples_are_cut_or_filled_to_fit_the_engine(here):
    rows = np.arange(40.0).reshape(10, 4)
    np.save(here / "rows.npy", rows)
    dynamic = batches(graphs.write(here / "m.onnx", graphs.DOUBLE), samples="rows.npy")
    assert [(len(batch), batch.dtype) for batch in dynamic] == [(8, np.float32), (2, np.float32)]
    fixed = batches(graphs.write(here / "m.onnx", graphs.DOUBLE.replace("[n", "[6")), samples="rows.npy")
    np.testing.assert_array_equal(np.concatenate(fixed), [*rows, *rows[:2]])


def test_a_folder_of_pictures_is_preprocessed_by_the_recipe(here):
    (here / "cats").mkdir()
    Image.new("RGB", (40, 30), (255, 0, 51)).save(here / "cats/ONE.PNG")
    (here / "cats/._ONE.PNG").write_bytes(b"what macOS leaves behind")
    path = graphs.write_convnet(here / "m.onnx")
    [batch] = batches(path, samples=".", image={"mean": 0.5, "std": 0.5})
    np.testing.assert_allclose(batch.mean((0, 2, 3)), [1, -1, -0.6], atol=1e-5)
    with pytest.raises(ConfigError, match="--mean and --std"):
        batches(path, samples=".")


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("s.npy", lambda file: np.save(file, np.ones((2, 5))), r"has shape \(2, 5\)"),
        ("s.npy", lambda file: np.save(file, np.ones((0, 4))), "no rows"),
        ("s.npy", lambda file: np.save(file, np.full((2, 4), np.nan)), "NaN"),
        ("s.npy", lambda file: np.save(file, np.array([{}])), "cannot read it as NumPy data"),
        ("s.npz", lambda file: np.savez(file, z=np.ones((2, 4))), r"takes the inputs \['x'\]"),
        ("s.npz", lambda file: file.write_bytes(b""), "cannot read it as NumPy data"),
        ("s.csv", lambda file: file.write_text("1,2,3,4"), "either .npy and .npz files or pictures"),
    ],
)
def test_bad_samples_are_named(here, name, save, message):
    save(here / name)
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        batches(graphs.write(here / "m.onnx", graphs.DOUBLE), samples=name)
