"""`trtpool build`, `inspect` and `doctor`, with the real parser and builder."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.build import graphs
from trtpool.backends import flavour
from trtpool.build import doctor
from trtpool.errors import DeviceError, EngineError

pytestmark = pytest.mark.skipif(not flavour.is_rtx(), reason="only TensorRT-RTX builds without a GPU")


def files(folder):
    return sorted(file.name for file in folder.iterdir())


def test_fp16_is_real_and_says_that_the_engine_was_not_run(trtpool, here):
    weight = np.random.default_rng(0).normal(size=(2048, 1024)).astype(np.float32)
    graphs.write(
        here / "m.onnx",
        "(float[n,2048] x) => (float[n,1024] y) { y = MatMul(x, w) }",
        external=True,
        w=weight,
    )
    assert "Accuracy" not in trtpool(
        "build", "m.onnx", "--no-gpu", "--precision", "fp32", "--workspace", "1GiB"
    )
    said = trtpool(
        "build", "--onnx=m.onnx", "--saveEngine=half.plan", "--fp16", "--no-gpu", "--workspace=512"
    )
    assert "the engine was NOT run" in said and "tolerance 5.00%" in said
    assert (here / "half.plan").stat().st_size < 0.6 * weight.nbytes < (here / "m.plan").stat().st_size


def test_a_miss_of_the_tolerance_leaves_the_old_plan(trtpool, here):
    graphs.write_mlp(here / "m.onnx")
    (here / "m.plan").write_text("old")
    said = trtpool("build", "m.onnx", "--no-gpu", "--fp16", "--tolerance", "1e-6", fails=True)
    assert "output 'y'" in said and "--tolerance" in said
    assert (here / "m.plan").read_text() == "old"


def test_int8_needs_samples_and_reports_its_error(trtpool, here):
    graphs.write_mlp(here / "m.onnx")
    assert "--samples" in trtpool("build", "m.onnx", "--no-gpu", "--int8", fails=True)
    np.save(here / "s.npy", np.random.default_rng(0).normal(size=(32, 256)))
    said = trtpool("build", "m.onnx", "--no-gpu", "--int8", "--samples", "s.npy")
    assert 0.1 < float(said.partition(": y ")[2].partition("%")[0]) < 5


def test_int8_calibrates_on_a_folder_of_pictures(trtpool, here):
    rng = np.random.default_rng(0)
    text = "(float[n,3,16,16] x) => (float[n,10] y) { flat = Flatten(x) y = MatMul(flat, w) }"
    graphs.write(here / "m.onnx", text, w=rng.normal(size=(768, 10)).astype(np.float32))
    (here / "photos/chats").mkdir(parents=True)
    for number, suffix in enumerate(["jpg", "JPEG", "png"] * 4):
        pixels = rng.integers(256, size=(10 + number, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(here / f"photos/chats/été {number}.{suffix}")
    (here / "photos/labels.txt").write_text("chat")
    command = "build", "m.onnx", "--no-gpu", "--int8", "--samples", "photos", "--mean", "0.5", "--std", "0.25"
    said = trtpool(*command)
    assert 0.1 < float(said.partition("photos: y ")[2].partition("%")[0]) < 3
    assert (here / "m.plan").exists()
    (here / "photos/broken.jpg").write_text("not a picture")
    assert "broken.jpg" in trtpool(*command, fails=True)


def test_int8_convolutions_build_or_the_error_says_what_to_install(trtpool, here):
    graphs.write_convnet(here / "m.onnx")
    np.save(here / "s.npy", np.random.default_rng(0).normal(size=(8, 3, 16, 16)))
    too_old = flavour.library().__version__.startswith("1.6.")
    said = trtpool("build", "m.onnx", "--no-gpu", "--int8", "--samples", "s.npy", fails=too_old)
    assert ("TensorRT-RTX 1.7" if too_old else "Wrote") in said


def test_shapes_in_trtexecs_spelling_and_from_a_config(trtpool, here):
    graphs.write(here / "m.onnx", '(float[n,height] "x:0") => (float[n,height] y) { y = Relu("x:0") }')
    assert "'height'" in trtpool("build", "m.onnx", "--no-gpu", fails=True)
    assert "no input 'x'" in trtpool("build", "m.onnx", "--no-gpu", "--optShapes=x:1x8", fails=True)
    assert "not like" in trtpool("build", "m.onnx", "--no-gpu", "--optShapes=1x8", fails=True)
    assert files(here) == ["m.onnx"]
    trtpool(
        "build", "m.onnx", "--no-gpu", "--minShapes='x:0':1x1", "--optShapes=x:0:2x8", "--maxShapes=x:0:4x16"
    )
    shapes = {"x:0": {"min": [1, 1], "opt": [2, 8], "max": [4, 16]}}
    model = {"path": "m.onnx", "precision": "fp16", "shapes": shapes}
    (here / "pool.yaml").write_text(json.dumps({"models": {"a": model, "b": {"path": "m.onnx"}}}))
    assert "--model" in trtpool("build", "--config", "pool.yaml", "--no-gpu", fails=True)
    assert "Accuracy" in trtpool("build", "--config", "pool.yaml", "--model", "a", "--no-gpu", "-o", "a.plan")
    assert files(here) == ["a.plan", "m.onnx", "m.plan", "pool.yaml"]


def test_a_shape_tensor_needs_the_range_of_its_values(trtpool, here):
    graphs.write(here / "m.onnx", graphs.FILL)
    assert "values of input 'size'" in trtpool("build", "m.onnx", "--no-gpu", fails=True)
    assert "Accuracy" in trtpool(
        "build", "m.onnx", "--no-gpu", "--fp16", "--minShapes=size:1x1", "--maxShapes=size:8x8"
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (graphs.NONZERO, "NonZero"),
        ("(float[n,4] x) => (float[n,4] y) { y = local.Unheard(x) }", "Unheard"),
        ("(float[n,4] x, float[n,5] z) => (float[n,4] y) { y = Add(x, z) }", "broadcast"),
    ],
)
def test_a_failed_build_gives_tensorrts_reason_and_no_file(trtpool, here, text, reason):
    graphs.write(here / "m.onnx", text)
    assert reason in trtpool("build", "m.onnx", "--no-gpu", fails=True)
    assert files(here) == ["m.onnx"]


def test_an_input_that_is_also_an_output_is_refused_by_name(trtpool, here):
    graphs.write(here / "m.onnx", "(float[n,4] x) => (float[n,4] x, float[n,4] y) { y = Neg(x) }")
    assert "'x' is both an input and an output" in trtpool("build", "m.onnx", "--no-gpu", fails=True)


def test_missing_weights_and_bad_destinations_are_named(trtpool, here):
    graphs.write_mlp(here / "m.onnx", external=True)
    assert "cannot write" in trtpool("build", "m.onnx", "--no-gpu", "-o", "absent/m.plan", fails=True)
    assert "cannot write" in trtpool("build", "m.onnx", "--no-gpu", "-o", "m.onnx", fails=True)
    (here / "m.weights").unlink()
    assert "m.weights" in trtpool("build", "m.onnx", "--no-gpu", fails=True)
    assert "m.weights" in trtpool("build", "m.onnx", "--no-gpu", "--fp16", fails=True)


SIGNAL_MID_BUILD = """
import os, sys
from trtpool.build import progress
from trtpool.cli import main
progress._Bar.completed = lambda bar, steps: os.kill(os.getpid(), int(sys.argv[1]))
main(["build", "m.onnx", "--fp16", "--no-gpu"])
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 1)])
def test_a_build_that_is_killed_or_interrupted_leaves_no_file(here, monkeypatch, number, code):
    graphs.write_mlp(here / "m.onnx")
    monkeypatch.setenv("TMPDIR", str(here))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # It keeps files of its own in the temporary folder.
    ended = subprocess.run([sys.executable, "-c", SIGNAL_MID_BUILD, str(int(number))], capture_output=True)
    assert ended.returncode == code, ended.stderr
    assert files(here) == ["m.onnx"]


def test_a_plugin_library_that_cannot_load_is_named(trtpool, here):
    graphs.write(here / "m.onnx", graphs.DOUBLE)
    (here / "libmine.so").write_text("not a library")
    assert "libmine.so" in trtpool("build", "m.onnx", "--no-gpu", "--plugin", "libmine.so", fails=True)


def test_inspect_shows_an_onnx_files_tensors_as_plain_text(trtpool, here):
    graphs.write(
        here / "m.onnx", '(float[n,4] "[red]x") => (float[n,4] y) { y = Softmax<axis = 0>("[red]x") }'
    )
    said = trtpool("inspect", "m.onnx")
    assert "[red]x" in said and "(n, 4)" in said and "may mix: its Softmax node" in said
    assert json.loads(trtpool("inspect", "m.onnx", "--json"))["outputs"][0]["shape"] == [-1, 4]


@pytest.mark.parametrize(
    ("name", "version", "capability", "advice"),
    [
        ("tensorrt", "7.2.3.4", None, r"10\.3 or later.*pip install"),
        ("tensorrt", "8.6.1", None, r"10\.3 or later.*pip install"),
        ("tensorrt_rtx", "1.7.1.116", (9, 0), r"Hopper.*pip install"),
    ],
)
def test_an_unusable_library_is_refused_with_what_to_install(name, version, capability, advice):
    with pytest.raises(DeviceError, match=advice):
        flavour.check_version(name, version, capability)


def test_doctor_runs_a_model_and_fails_on_an_unusable_cache(trtpool, here, monkeypatch):
    (here / "file").touch()
    monkeypatch.setenv("TRTPOOL_CACHE", str(here / "file/cache"))
    findings = {finding["check"]: finding for finding in json.loads(trtpool("doctor", "--json", fails=True))}
    assert [check for check, finding in findings.items() if finding["state"] == "failed"] == ["cache"]
    assert "TRTPOOL_CACHE" in findings["cache"]["fix"]
    assert findings["CPU backend"]["state"] == findings["TensorRT"]["state"] == "ok"


def test_doctor_outlives_a_test_process_that_dies():
    with pytest.raises(EngineError, match="crashed with exit code 1"):
        doctor.in_new_process(sys.exit)


@pytest.mark.parametrize(
    ("installed", "fix"),
    [
        (
            {"tensorrt_cu13": "10.16"},
            "Upgrade the driver to 580 or later, or replace tensorrt-cu13: pip install tensorrt-cu12",
        ),
        (
            {"cuda-bindings": "13.1"},
            "Upgrade the driver to 580 or later, or replace cuda-bindings: pip install 'cuda-bindings==12.*'",
        ),
        ({"tensorrt-rtx-cu12": "1.6", "cuda-bindings": "12.9"}, ""),
    ],
)
def test_doctor_compares_the_libraries_cuda_with_the_drivers(installed, fix):
    assert doctor.compare_cuda_versions((12, 4), installed).fix == fix
