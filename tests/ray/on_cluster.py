"""Tests on a two-node Ray cluster. `test_ray.py` runs them in a network namespace of their own."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import tritonclient.http
import yaml
from ray import serve
from ray.cluster_utils import Cluster
from tritonclient.utils import InferenceServerException

from scripts.benchmark.server import free_port
from tests.gateway.serving import Served, all_models, inputs, picture, scrape, wait_until
from trtpool.ray import PoolPredictor, app

_HOOKS = """
import os

def sign(outputs):
    return {**outputs, "worker": [os.getpid()] * len(outputs["sum"])}
"""


@pytest.fixture(scope="module")
def config_file(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("ray")
    models = all_models(folder)
    (folder / "signing.py").write_text(_HOOKS)
    chosen = {"pair": {**models["pair"], "after": "signing:sign"}, "colour": models["colour"]}
    # Every replica would claim this port, if it did not leave HTTP to Ray.
    (folder / "pool.yaml").write_text(yaml.safe_dump({"http": "127.0.0.1:1", "models": chosen}))
    return folder / "pool.yaml"


@pytest.fixture(scope="module")
def cluster():
    assert [name for name, card in psutil.net_if_stats().items() if card.isup] == ["lo"], "run test_ray.py"
    node = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        nodes.add_node(**node)
        ray.init(nodes.address)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


def test_map_batches_adds_the_outputs_as_columns(cluster, config_file):
    colours = {"red": (0, 0, 255), "green": (0, 255, 0), "blå": (255, 0, 0)}
    rows = [{"name": name, "bytes": picture(bgr)} for name, bgr in colours.items()] * 10
    answers = (
        ray.data.from_items(rows, override_num_blocks=2)
        .map_batches(
            PoolPredictor,
            fn_constructor_args=[config_file, "colour", {"image": "bytes"}],
            batch_size=8,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        .take_all()
    )
    assert Counter((row["name"], row["labels"][0]) for row in answers) == {
        (name, name): 10 for name in colours
    }
    assert "bytes" not in answers[0]


def test_the_predictor_takes_tensor_columns_and_names_a_missing_one(cluster, config_file):
    predict = PoolPredictor(config_file, "pair", keep_inputs=True)
    a, b = np.arange(8.0).reshape(2, 4), np.empty(2, object)
    b[:] = [[1, 1, 1, 1], [2, 2, 2, 2]]
    result = predict({"a": a, "b": b})
    assert (result["sum"].tolist(), result["a"] is a) == ([[1, 2, 3, 4], [6, 7, 8, 9]], True)
    with pytest.raises(ValueError, match=r"but not \['b'\]"):
        predict({"a": a})


def test_both_nodes_serve_and_one_carries_on_when_the_other_is_killed(cluster, config_file):
    port, wire = free_port(), tritonclient.http
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    serve.run(app({"config": config_file, "replicas": 2}))
    served = Served(None, None, {"http": f"127.0.0.1:{port}"})
    a = np.random.default_rng(0).random((3, 4), np.float32)

    def ask() -> int | None:
        """The pid of the worker that answered."""
        with served.triton_client(wire) as client:
            try:
                result = client.infer("pair", inputs(wire, a=a, b=a))
            except InferenceServerException:
                return None
        np.testing.assert_array_equal(result.as_numpy("sum"), 2 * a)
        return int(result.as_numpy("worker")[0])

    def node_of(pid: int) -> int:
        return next(parent.pid for parent in psutil.Process(pid).parents() if parent.name() == "raylet")

    try:
        workers = {ask() for _ in range(40)}
        by_node = {node_of(pid): pid for pid in workers}
        assert len(workers) == len(by_node) == 2
        assert json.loads(served.request("/v2/models/colour/infer", picture((0, 0, 255)))[1])["outputs"]
        assert served.request("/v2/models/absent")[0] == 404
        assert scrape(served.request("/metrics")[1])("trtpool_ready") == 1

        (victim,) = cluster.worker_nodes
        lost = by_node.pop(victim.all_processes["raylet"][0].process.pid)
        cluster.remove_node(victim, allow_graceful=False)
        wait_until(lambda: all(ask() in by_node.values() for _ in range(50)), 60)
        wait_until(lambda: not psutil.pid_exists(lost) or psutil.Process(lost).status() == "zombie")
    finally:
        serve.shutdown()
