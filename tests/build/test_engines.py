"""Every kind of engine, served by a real pool. One pool serves them all, to keep the GPU tests short."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.build import graphs
from trtpool import InputError, Pool, PoolError
from trtpool.backends import flavour

gpu = pytest.mark.gpu

TYPES = """(bfloat16[n,2] "input.1", bool[n,2] keep, float16[n,2] half)
    => (bfloat16[n,2] "437", bool[n,2] drop, float16[n,2] twice) {
    negated = Neg("input.1")
    "437" = Where(keep, "input.1", negated)
    drop = Not(keep)
    twice = Add(half, half)
}"""
# The length of `y` is the number of positive values, which only the run itself reveals.
LEADING = """(float[n] x) => (float[found] y) <float zero = {0}, int64[1] start = {0}> {
    positive = Greater(x, zero)
    ones = Cast<to = 7>(positive)
    end = ReduceSum(ones)
    y = Slice(x, start, end)
}"""


def settings(folder, devices, **models):
    return {"listen": f"ipc://{folder}/s", "devices": devices, "models": models}


def build_by_hand(model, plan, profiles, capability=None):
    """A plan as other tools make them. `profiles` holds the smallest and largest shape of `x` in each."""
    trt, log = flavour.library(), flavour.Log()
    builder = trt.Builder(log.logger)
    network, config = flavour.create_network(builder), builder.create_builder_config()
    parser = trt.OnnxParser(network, log.logger)
    assert parser.parse_from_file(str(model)), log.reason()
    for low, high in profiles:
        profile = builder.create_optimization_profile()
        profile.set_shape("x", low, high, high)
        config.add_optimization_profile(profile)
    if capability:
        config.num_compute_capabilities = 1
        config.set_compute_capability(capability, 0)
    else:
        flavour.target_gpu(config, (0, 0))
    built = builder.build_serialized_network(network, config)
    assert built is not None, log.reason()
    plan.write_bytes(built)
    return plan


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    double = graphs.write(folder / "double.onnx", graphs.DOUBLE)
    plain = build_by_hand(double, folder / "plain.plan", [((1, 4), (4, 4))]).read_bytes()
    header = json.dumps({"description": "Ultralytics model", "names": {"0": "café"}}).encode()
    (folder / "yolo.engine").write_bytes(len(header).to_bytes(4, "little", signed=True) + header + plain)
    wide = graphs.write(folder / "wide.onnx", graphs.DOUBLE.replace(",4]", ",width]"))
    build_by_hand(wide, folder / "profiles.trt", [((1, 1), (4, 8)), ((1, 16), (2, 32))])
    return folder


@pytest.fixture(scope="module", params=["cpu", pytest.param([0], id="gpu", marks=gpu)])
def client(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    models = {
        "mlp": {
            "path": graphs.write_mlp(folder / "mlp.onnx", external=True),
            "precision": "fp16",
            "max_batch": 2,
        },
        "norm": {
            "path": graphs.write(folder / "norm.onnx", graphs.LAYER_NORM),
            "precision": "fp16",
            "max_batch": 4,
        },
        "fill": {"path": graphs.write(folder / "fill.onnx", graphs.FILL), "shapes": graphs.FILL_SIZES},
    }
    with Pool(settings(folder, request.param, **models)) as pool, pool.client() as client:
        client.on_gpu = request.param != "cpu"
        yield client


def test_fp16_is_close_and_on_the_gpu_really_fp16(client):
    first, second = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32) / 16
    x = np.random.default_rng(1).normal(size=(2, 256)).astype(np.float32)
    y = client.infer(x, model="mlp")["y"]
    np.testing.assert_allclose(y, np.maximum(x @ first, 0) @ second, atol=0.02)
    assert y.dtype == np.float32
    # Either sign will do, as TensorRT may fuse away the cast at one end.
    rounded, underflows = (y == y.astype(np.float16)).all(), not client.infer(x / 1e9, model="mlp")["y"].any()
    assert (rounded or underflows) == client.on_gpu


def test_layer_norm_near_300_gives_no_nan_in_fp16(client):
    x = graphs.near_300(4)
    np.testing.assert_allclose(client.infer(x, model="norm")["y"], graphs.layer_norm(x), atol=0.02)


def test_a_shape_tensor_input(client):
    def fill(size):
        return client.infer({"x": np.float32([7]), "size": np.array(size)}, model="fill")["y"]

    for size in [(2, 3), (8, 1), (2, 3)]:
        np.testing.assert_array_equal(fill(size), np.full(size, 7, np.float32), strict=True)
    if client.on_gpu:
        with pytest.raises(PoolError):
            fill((9, 9))
        assert fill((1, 2)).shape == (1, 2)


def test_nonzero_has_its_real_shape_and_is_never_merged(tmp_path):
    model = {"path": graphs.write(tmp_path / "m.onnx", graphs.NONZERO)}
    with Pool(settings(tmp_path, "cpu", m=model)) as pool, pool.client() as client:
        futures = [client.submit(np.float32(x)) for x in [[0, 1, 0, 2], [0, 0, 0, 0]] * 20]
        for some, none in zip(futures[::2], futures[1::2], strict=True):
            assert (some.result()["y"].tolist(), none.result()["y"].shape) == ([[1, 3]], (1, 0))
        assert "NonZero" in client.models()["m"].verdict


@gpu
def test_an_output_sized_by_the_data(tmp_path):
    model = {"path": graphs.write(tmp_path / "m.onnx", LEADING)}
    with Pool(settings(tmp_path, [0], m=model)) as pool, pool.client() as client:
        for x, y in [([5, -1, 2, 0], [5, -1]), ([0, 0, 0, 0], []), ([1] * 40, [1] * 40)]:
            assert client.infer(np.float32(x))["y"].tolist() == y


@gpu
def test_ready_plans_and_unusual_types(plans):
    models = {"yolo": {"path": plans / "yolo.engine"}, "profiles": {"path": plans / "profiles.trt"}}
    models["types"] = {"path": graphs.write(plans / "types.onnx", TYPES, opset=18), "max_batch": 1}
    with Pool(settings(plans, [0], **models)) as pool, pool.client() as client:
        for name, shape in [
            ("yolo", (3, 4)),
            ("profiles", (4, 8)),
            ("profiles", (2, 20)),
            ("profiles", (1, 1)),
        ]:
            x = np.random.default_rng(0).random(shape, np.float32)
            np.testing.assert_array_equal(client.infer(x, model=name)["y"], 2 * x)
        with pytest.raises(InputError, match=r"1\.\.8.*16\.\.32"):
            client.infer(np.ones((1, 12), np.float32), model="profiles")

        x = np.float32([[1.007, 3]])  # Rounded, 1.007 is 1.0078125; truncated, it is 1.
        got = client.infer({"input.1": x, "keep": np.array([[True, False]]), "half": x}, model="types")
        np.testing.assert_array_equal(got["437"], np.array([[1.0078125, -3]], bfloat16), strict=True)
        np.testing.assert_array_equal(got["drop"], np.array([[False, True]]), strict=True)
        np.testing.assert_array_equal(got["twice"], 2 * x.astype(np.float16), strict=True)


REMEDY = r"(?s)bad\.plan.*trtpool build"


def bumped(plan, offset):
    return plan[:offset] + bytes([plan[offset] + 1]) + plan[offset + 1 :]


@gpu
@pytest.mark.parametrize("kind", ["empty", "truncated", "onnx", "other library", "other format"])
def test_a_plan_that_cannot_load_gives_one_error_with_the_remedy(plans, tmp_path, kind):
    plain, bad = (plans / "plain.plan").read_bytes(), tmp_path / "bad.plan"
    contents = {
        "empty": b"",
        "truncated": plain[: len(plain) // 2],
        "onnx": (plans / "double.onnx").read_bytes(),
        # A plan starts with its library's tag, and has its format's number at 8.
        "other library": (b"ftrt" if flavour.is_rtx() else b"vtrt") + plain[4:],
        "other format": bumped(plain, 8),
    }
    bad.write_bytes(contents[kind])
    with pytest.raises(PoolError, match=REMEDY) as caught, Pool(settings(tmp_path, [0], m={"path": bad})):
        pass
    assert "gave no reason" not in str(caught.value)


@gpu
def test_a_plan_for_another_gpu_is_refused_or_right(plans, tmp_path):
    """RTX compiles its kernels as it loads, and 1.6.1 on an H200 does take a plan built for SM120."""
    if not flavour.is_rtx():
        pytest.skip("only TensorRT-RTX builds for a GPU that is not there")
    blackwell = flavour.library().ComputeCapability.SM120
    plan = build_by_hand(plans / "double.onnx", tmp_path / "bad.plan", [((1, 4), (4, 4))], blackwell)
    try:
        with Pool(settings(tmp_path, [0], m={"path": plan})) as pool, pool.client() as client:
            assert client.infer(np.float32([[1, 2, 3, 4]]))["y"].tolist() == [[2, 4, 6, 8]]
    except PoolError as error:
        assert re.search(REMEDY, str(error))


@gpu
def test_build_runs_the_engine_and_inspect_reads_it(trtpool, here):
    graphs.write_mlp(here / "m.onnx")
    assert "the engine's error against FP32" in trtpool("build", "m.onnx", "--fp16", "--max-batch", "8")
    assert "(1..8, 256)" in trtpool("inspect", "m.plan")
    np.save(here / "s.npy", np.random.default_rng(0).normal(size=(32, 256)))
    said = trtpool("build", "m.onnx", "--int8", "--samples", "s.npy")
    print(said)
    assert "the engine's error against FP32" in said


@gpu
def test_an_overflow_that_only_the_engine_shows_fails_the_build(trtpool, here):
    big = np.full((64, 64), 4000, np.float32)
    graphs.write(
        here / "m.onnx",
        "(float[n,64] x) => (float[n,64] y) { a = MatMul(x, big) b = Relu(a) y = MatMul(b, small) }",
        big=big,
        small=1 / big,
    )
    assert "NaN or infinity" in trtpool("build", "m.onnx", "--fp16", fails=True)
    assert not (here / "m.plan").exists()
    trtpool("build", "m.onnx", "--fp16", "--keep-fp32", "MatMul", "--keep-fp32", "Relu")


@gpu
def test_doctor_runs_an_engine(trtpool):
    assert "built and ran a tiny engine" in trtpool("doctor")


# A library that registers its plugin as it loads, as compiled plugins do, but needs no TensorRT headers.
LOADER = """
int PyGILState_Ensure(void); void PyGILState_Release(int); int PyRun_SimpleString(const char *);
__attribute__((constructor)) static void load(void) {
    int held = PyGILState_Ensure();
    PyRun_SimpleString("import copy_plugin");
    PyGILState_Release(held);
}
"""


@gpu
def test_a_plugin(tmp_path, monkeypatch):
    if flavour.is_rtx():
        pytest.skip("TensorRT-RTX runs no plugin written in Python")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "copy.so"], input=LOADER.encode(), check=True
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    text = """(float[n,4] x) => (float[n,4] y) <float[n,4] b> {
        a = Add(x, x) b = local.CopyPlugin(a) y = Add(b, x) }"""
    model = {
        "path": graphs.write(tmp_path / "m.onnx", text),
        "plugins": [tmp_path / "copy.so"],
        "precision": "fp16",
    }
    with Pool(settings(tmp_path, [0], m=model)) as pool, pool.client() as client:
        assert client.infer(np.float32([[1, 2, 3, 4]]))["y"].tolist() == [[3, 6, 9, 12]]
