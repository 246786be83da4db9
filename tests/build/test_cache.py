import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.build import graphs
from trtpool.backends import flavour
from trtpool.backends.driver import Gpu
from trtpool.build import cache
from trtpool.build.engines import engine_for, entry_for
from trtpool.build.graph import describe
from trtpool.config.model import ModelConfig
from trtpool.errors import BuildError, EngineError

pytestmark = pytest.mark.skipif(not flavour.is_rtx(), reason="only TensorRT-RTX builds without a GPU")

GPU = Gpu(0, "NVIDIA H100", "GPU-a", (9, 0), 80 << 30)
WORKER = """
import sys
from trtpool.build.engines import engine_for
from trtpool.config.model import ModelConfig
built = engine_for(ModelConfig(path="m.onnx"), None).built
print(built, "onnx" in sys.modules or "onnxruntime" in sys.modules)
"""


@pytest.fixture
def config(here):
    return ModelConfig(path=graphs.write_mlp(here / "m.onnx", external=True))


def test_a_hit_gives_the_same_plan_and_graph_wherever_the_model_lies(here, config):
    first = engine_for(config, None)
    shutil.copytree(here, here.with_name("copy"))
    second = engine_for(ModelConfig(path=here.with_name("copy") / "m.onnx", independent_rows=True), None)
    assert (first.built, second.built) == (True, False)
    assert (second.plan, second.graph) == (first.plan, describe(config))


def test_many_workers_build_once_and_the_others_import_no_onnx(config):
    entry_for(config, None)
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE) for _ in range(8)]
    assert sorted(worker.communicate()[0] for worker in workers) == [b"False False\n"] * 7 + [b"True True\n"]


def test_everything_that_matters_changes_the_key(here, config):
    np.save(here / "s.npy", np.ones((1, 256)))
    (here / "plugin.so").write_text("one")
    shapes = {"x": {"min": [1, 256], "opt": [1, 256], "max": [2, 256]}}
    options = [
        *({}, {"precision": "fp16"}, {"max_batch": 2}, {"shapes": shapes}, {"workspace": "1GiB"}),
        *({"tolerance": 0.5}, {"keep_fp32": ["Relu"]}, {"plugins": ["plugin.so"]}, {"samples": "s.npy"}),
        {"samples": "s.npy", "image": {"mean": 0.5}},
    ]
    keys = [entry_for(ModelConfig(path="m.onnx", **changed), GPU) for changed in options]
    keys += [entry_for(config, gpu) for gpu in (GPU._replace(name="H200"), GPU._replace(capability=(8, 9)))]

    everything = ModelConfig(path="m.onnx", plugins=["plugin.so"], samples="s.npy")
    for name in ("m.weights", "s.npy", "plugin.so"):
        keys.append(entry_for(everything, GPU))
        (here / name).write_bytes((here / name).read_bytes()[:-1] + b"!")
    keys.append(entry_for(everything, GPU))
    graphs.write(here / "m.onnx", graphs.DOUBLE)
    keys.append(entry_for(everything, GPU))
    assert len(set(keys)) == len(keys)
    assert entry_for(config, GPU._replace(number=1, uuid="GPU-b")) == entry_for(config, GPU)


@pytest.mark.parametrize("name", ["engine.plan", "record.json"])
def test_a_damaged_entry_is_rebuilt(config, name):
    plan = engine_for(config, None).plan
    plan.with_name(name).write_bytes(b"{")
    assert engine_for(config, None).built
    assert plan.stat().st_size > 256 * 256 * 4


def test_a_failed_build_is_not_cached(here):
    config = ModelConfig(path=graphs.write(here / "m.onnx", graphs.NONZERO))
    with pytest.raises(BuildError, match="NonZero"):
        engine_for(config, None)
    assert not entry_for(config, None).folder.exists()


def test_a_ready_plan_gets_a_runtime_cache_by_its_content(here):
    (here / "m.PLAN").write_text("one")
    first = engine_for(ModelConfig(path="m.PLAN"), GPU)
    (here / "m.PLAN").write_text("two")
    assert (first.plan, first.graph, first.runtime_cache.parent.is_dir()) == (here / "m.PLAN", None, True)
    assert engine_for(ModelConfig(path="m.PLAN"), GPU).runtime_cache != first.runtime_cache


def test_an_unusable_cache_folder_names_the_setting(here, config, monkeypatch):
    monkeypatch.setenv("TRTPOOL_CACHE", str(here / "m.onnx/cache"))
    with pytest.raises(EngineError, match="Set TRTPOOL_CACHE"):
        engine_for(config, None)


def test_the_command_lists_and_clears_only_its_own_files(trtpool, here, config):
    engine_for(config, None)
    engine_for(ModelConfig(path="m.onnx", max_batch=2), None)
    (cache.folder() / "notes.txt").write_text("mine")
    first, second = json.loads(trtpool("cache", "list", "--json"))
    assert (first["source"], first["library"]) == (str(config.path), flavour.describe())
    assert "2 entries" in trtpool("cache")

    trtpool("cache", "clear", "unknown", fails=True)
    trtpool("cache", "clear", first["key"][:8])
    assert json.loads(trtpool("cache", "list", "--json")) == [second]
    trtpool("cache", "clear")
    assert cache.entries() == []
    assert (cache.folder() / "notes.txt").read_text() == "mine"
