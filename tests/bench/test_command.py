import json
import subprocess
import sys
from xml.etree import ElementTree

import onnx
import pytest
from click.testing import CliRunner

from trtpool import Pool
from trtpool.cli import main

QUICK = ["--seconds", "0.3", "--warmup", "0"]
CONFIG = """
devices: cpu
lanes: 1
models:
  fast: {path: double.onnx}
  slow: {path: double.onnx, max_batch: 1, after: "bench_hooks:slow"}
  flaky: {path: double.onnx, after: "bench_hooks:flaky"}
"""
HOOKS = """
import itertools, time

calls = itertools.count(1)

def slow(outputs):
    time.sleep(0.02)
    return outputs

def flaky(outputs):
    if next(calls) % 5 == 0:
        raise ValueError("[bold]unlucky")
    return outputs
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    graph = "g (float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }"
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}'), folder / "double.onnx"
    )
    (folder / "bench_hooks.py").write_text(HOOKS)
    (folder / "pool.yaml").write_text(CONFIG)
    return folder / "pool.yaml"


@pytest.fixture(scope="module")
def address(config):
    with Pool(config) as pool:
        yield str(pool.address)


def bench(*arguments):
    command = [sys.executable, "-m", "trtpool", "bench", *QUICK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_table_json_and_plot(address, tmp_path):
    plot = tmp_path / "Kurve ü.SVG"
    loads = "--concurrency", "1,9", "--rate", 200
    run = bench("--address", address, "-m", "fast", "-b", 3, *loads, "--json", "-", "--plot", plot)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["inputs"] == {"x": ["float32", [3, 4]]}
    assert [level.get("concurrency") or level["rate"] for level in report["levels"]] == [1, 9, 200]
    for level in report["levels"]:
        assert level["rows_per_s"] == pytest.approx(3 * level["jobs"] / level["seconds"])
        assert level["pool"]["compute_ms"] > 0 and 0 < level["p50_ms"] <= level["p99_ms"]
    assert report["levels"][0]["pool"]["batch_rows"] == pytest.approx(3, rel=0.05)
    assert "200/s" in run.stderr and "compute" in run.stderr
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")


def test_figures_respect_a_known_service_time(address):
    run = bench("--address", address, "-m", "slow", "--concurrency", 4, "--warmup", 0.2, "--json", "-")
    [level] = json.loads(run.stdout)["levels"]
    assert level["jobs"] <= level["seconds"] / 0.02 + 2
    assert level["p99_ms"] >= 3 * 20
    assert level["pool"]["queue_ms"] >= 10


def test_failed_jobs_are_counted_and_named(config):
    run = bench("--config", config, "-m", "flaky", "--concurrency", 2)
    assert run.returncode == 1
    assert "jobs failed at load 2" in run.stderr and "[bold]unlucky" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "choose one of"),
        ("-m fast --shape x:1x5", "(1, 5)"),
        ("-m fast --concurrency 1,0", "not in the range"),
        ("-m fast --concurrency many", "not a valid"),
        ("-m fast --rate nan", "not a number"),
        ("-m fast --seconds inf", "not in the range"),
        ("-m fast --plot curve.txt", ".svg"),
        ("-m fast --json /no/such/folder/out.json", "No such file"),
    ],
)
def test_mistakes_are_refused_before_any_load(address, arguments, words):
    result = CliRunner().invoke(main, ["bench", "--address", address, *arguments.split()])
    assert result.exit_code != 0 and words in result.output


def test_no_pool(tmp_path):
    run = bench("--address", f"ipc://{tmp_path}/none")
    assert run.returncode == 1 and f"{tmp_path}/none" in run.stderr and "Traceback" not in run.stderr
