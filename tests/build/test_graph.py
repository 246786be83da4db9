import numpy as np
import onnx
import pytest

from tests.build import graphs
from trtpool.build import onnx_file
from trtpool.build.graph import describe
from trtpool.config.build import BuildConfig
from trtpool.errors import EngineError
from trtpool.spec import TensorSpec


def verdict(here, body, signature="(float[n,6,4] x) => (float y)", **options):
    return describe(BuildConfig(path=graphs.write(here / "m.onnx", signature + body, **options))).mixes_rows


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("{ top = ReduceMax(x) y = Div(x, top) }", "ReduceMax"),
        ("{ y = ReduceMean<axes = [0, 2]>(x) }", "ReduceMean"),
        ("{ y = ReduceMean<axes = [-3]>(x) }", "ReduceMean"),
        ("<int64[1] axes = {0}> { y = ReduceSum(x, axes) }", "ReduceSum"),
        ("{ y = Softmax<axis = 0>(x) }", "Softmax"),
        ("{ y = LayerNormalization<axis = 0>(x, x) }", "LayerNormalization"),
        ("<int64[1] k = {1}> { y, at = TopK<axis = 0>(x, k) }", "TopK"),
        ("{ axis = Constant<value_int = 0>() y = CumSum(x, axis) }", "CumSum"),
        ("{ at = ArgMax(x) y = Cast<to = 1>(at) }", "ArgMax"),
        ("{ t = Transpose<perm = [1, 2, 0]>(x) y = Softmax(t) }", "Softmax"),
        ("<int64[1] flat = {-1}> { f = Reshape(x, flat) y = Softmax(f) }", "Softmax"),
        (
            "{ t = Transpose<perm = [1, 2, 0]>(x) s = Transpose<perm = [1, 0, 2]>(x) y = MatMul(s, t) }",
            "MatMul",
        ),
        ("{ q, y, zero = DynamicQuantizeLinear(x) }", "DynamicQuantizeLinear"),
        ("{ at = NonZero(x) y = Cast<to = 1>(at) }", "NonZero"),
        (
            """<bool yes = {1}> { y = If(yes) <then_branch = a () => (float t) { t = ReduceMin(x) },
                                               else_branch = b () => (float e) { e = Identity(x) }> }""",
            "ReduceMin",
        ),
        (
            """{ y = local.Scale(x) }
            <domain: "local", opset_import: ["": 17]>
            Scale (a) => (b) { top = ReduceMax(a) b = Div(a, top) }""",
            "ReduceMax",
        ),
    ],
)
def test_mixing_is_found_and_named(here, body, culprit):
    assert f"its {culprit} node" in verdict(here, body)


@pytest.mark.parametrize(
    "body",
    [
        "{ y = ReduceMean<axes = [1, 2]>(x) }",
        "{ y = Softmax(x) }",
        "{ y = LayerNormalization<axis = 1>(x, x) }",
        "{ s = Shape(x) count = ReduceProd(s) flat = Reshape(x, count) y = Reshape(flat, s) }",
        "<float[2] w = {1, 2}> { top = ReduceMax(w) y = Div(x, top) }",
        "{ sequence_first = Transpose<perm = [1, 0, 2]>(x) y = Softmax<axis = 0>(sequence_first) }",
        "<int64[2] heads = {-1, 4}> { h = Reshape(x, heads) y = Softmax(h) }",
        "{ y = ReduceSum<noop_with_empty_axes = 1>(x) }",
    ],
)
def test_no_false_alarm(here, body):
    assert verdict(here, body) is None


def test_a_fixed_batch_can_mix_unless_it_is_one_row(here):
    assert verdict(here, "{ y = Softmax<axis = 0>(x) }", "(float[8,16] x) => (float y)")
    assert not verdict(here, "{ y = Softmax<axis = 1>(x) }", "(float[8,16] x) => (float y)")
    assert not verdict(here, "{ y = ReduceMax(x) }", "(float[1,16] x) => (float y)")


def test_tensors_have_names_types_and_dimension_names(here):
    text = "(bfloat16[n,?,3] x, bfloat16[3] weight) => (bfloat16[n,?,3] y) { y = Add(x, weight) }"
    weight = np.ones(3, onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    graph = describe(BuildConfig(path=graphs.write(here / "m.onnx", text, weight=weight)))
    assert graph.inputs == (TensorSpec("x", "bfloat16", (-1, -1, 3), ("n", "", "")),)
    assert graph.outputs == (TensorSpec("y", "bfloat16", (-1, -1, 3), ("n", "", "")),)


def test_text_inputs_are_refused_by_name(here):
    with pytest.raises(EngineError, match="'words' has the type STRING, but"):
        verdict(here, "{ y = Cast<to = 1>(words) }", "(string[n] words) => (float[n] y)")


def test_inputs_that_no_job_could_fill_are_refused(here):
    with pytest.raises(EngineError, match="how many axes the input 'x' has"):
        verdict(here, "{ y = Neg(x) }", "(float[] x) => (float[] y)")
    with pytest.raises(EngineError, match="has no inputs"):
        verdict(here, "{ y = Constant<value_float = 1.0>() }", "() => (float y)")


@pytest.mark.parametrize("keep", [0, 1000])
def test_an_empty_or_truncated_file_is_refused(here, keep):
    path = graphs.write_mlp(here / "m.onnx")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(EngineError, match="not an ONNX model, or is cut short"):
        describe(BuildConfig(path=path))


@pytest.mark.parametrize("states_length", [True, False])
def test_external_weights_that_are_cut_short_are_refused(here, states_length):
    path = graphs.write_mlp(here / "m.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    for tensor in () if states_length else model.graph.initializer:
        onnx.external_data_helper.remove_external_data_field(tensor, "length")
    path.write_bytes(model.SerializeToString())
    assert describe(BuildConfig(path=path)).mixes_rows is None
    weights = here / "m.weights"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(EngineError, match=r"m\.weights.* is cut short"):
        describe(BuildConfig(path=path))


def test_weights_may_be_linked_as_in_hugging_faces_cache(here):
    expected = onnx.load(graphs.write_mlp(here / "m.onnx", external=True)).graph.initializer[1].raw_data
    (here / "blobs").mkdir()
    for number, name in enumerate(("m.onnx", "m.weights")):
        (here / name).symlink_to((here / name).rename(here / "blobs" / str(number)))
    assert onnx_file.load(here / "m.onnx").graph.initializer[1].raw_data == expected
