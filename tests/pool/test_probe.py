"""How a worker decides to batch models whose graphs give nothing away."""

import onnx
import onnx.parser
import pytest

from trtpool import ConfigError
from trtpool.config import ModelConfig
from trtpool.worker.model import Model


@pytest.fixture
def load(tmp_path):
    def load(graph, **settings):
        path = tmp_path / "model.onnx"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {graph}'), path)
        return Model("net", ModelConfig(path=path, **settings), None, 1, False, None).spec

    return load


def echo(shift, weight):
    """Adds to each row a share of the one `shift` places before it."""
    start, end = (0, -shift) if shift > 0 else (-shift, 999)
    return f"""(float[N,2] x) => (float[N,2] y)
        <int64[4] pads = {{{max(shift, 0)}, 0, {max(-shift, 0)}, 0}}, int64[1] axes = {{0}},
         int64[1] start = {{{start}}}, int64[1] end = {{{end}}}, float weight = {{{weight}}}> {{
        longer = Pad(x, pads)
        shifted = Slice(longer, start, end, axes)
        share = Mul(shifted, weight)
        y = Add(x, share) }}"""


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (echo(1, 0.0005), "changes when"),
        (echo(-1, 0.0005), "other rows"),
        (echo(2, 1.0), "other rows"),
        (echo(-2, 1.0), "other rows"),
        ("(float[3] x) => (float[3] y) <float[3] flip = {1, 1, -1}> { y = Mul(x, flip) }", "its place"),
        ("(float[N,2] x) => (float[2] y) <float[2] k = {1, 1}> { y = Identity(k) }", "one row per"),
        ("(float[N,2] x) => (float[3] y) <float[3] k = {1, 1, 1}> { y = Identity(k) }", "one row per"),
        ("(float[0,2] x) => (float[0,2] y) { y = Neg(x) }", "no first axis"),
        (
            "(float[N,2] a, float[M,2] b) => (float[N,2] y, float[M,2] z) { y = Neg(a) z = Neg(b) }",
            "own numbers",
        ),
    ],
)
def test_such_jobs_run_alone(load, graph, reason):
    spec = load(graph)
    assert not spec.merge
    assert reason in spec.verdict


@pytest.mark.parametrize("max_batch", [1, 2, 3, 64])
def test_independent_rows_are_merged(load, max_batch):
    assert load(echo(1, 0.0), max_batch=max_batch).merge


@pytest.mark.parametrize(
    ("graph", "pad", "message"),
    [
        ("(float[N,L] x) => (float[N,1] y) <int64[1] a = {1}> { y = ReduceMax(x, a) }", True, "changes"),
        ("(float[N,L,2] x) => (float[N,2,L] y) { y = Transpose<perm = [0, 2, 1]>(x) }", True, "trimmed"),
        ("(int32[N,L] x) => (int32[N,L] y) { y = Neg(x) }", {"values": {"x": 1e30}}, "cannot hold"),
    ],
)
def test_padding_that_would_show_is_refused(load, graph, pad, message):
    with pytest.raises(ConfigError, match=message):
        load(graph, pad=pad)


def test_a_maximum_may_be_padded_with_a_low_value(load):
    graph = "(float[N,L] x) => (float[N,1] y) <int64[1] a = {1}> { y = ReduceMax(x, a) }"
    assert load(graph, pad={"values": {"x": -1e30}}).pad_lengths


def test_a_huge_max_batch_gives_a_short_list_of_sizes(load):
    sizes = load(echo(1, 0.0), max_batch=30_000_000).batch_sizes
    assert (sizes[:3], sizes[-1]) == ((1, 2, 3), 30_000_000)
    assert len(sizes) < 2000
