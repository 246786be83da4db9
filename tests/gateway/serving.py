"""Real pools with gateways, and short ways to talk to them."""

import http.client
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from onnx import helper
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from scripts.kserve import models
from trtpool import Pool, PoolClient

_HOOKS = """
import time
from pathlib import Path

def obey(inputs):
    "Sleeps for as many seconds as the first value says, and fails if it is negative."
    Path(__file__).with_name("started").touch()
    time.sleep(float(inputs["x"].flat[0]))
    return inputs
"""


class Served(NamedTuple):
    pool: Pool
    client: PoolClient
    endpoints: dict[str, str]

    def triton_client(self, wire, **options):
        return wire.InferenceServerClient(self.endpoints[wire.__name__.rpartition(".")[2]], **options)

    def request(self, path: str, body: Any = None, **headers: str) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(self.endpoints["http"], timeout=20)) as connection:
            named = {key.replace("_", "-"): value for key, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, body, named)
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def serving(folder: Path, pool_models: dict, **settings: Any) -> Iterator[Served]:
    listen = {"http": "127.0.0.1:0", "grpc": "127.0.0.1:0", "gateway": {"processes": 1}}
    config = {"folder": folder, "devices": "cpu", "models": pool_models, **listen, **settings}
    with Pool(config) as pool, pool.client() as client:
        yield Served(pool, client, client.status()["endpoints"])


def all_models(folder: Path) -> dict:
    found = models.for_trtpool(folder)
    (folder / "slow_hooks.py").write_text(_HOOKS)
    mean = [helper.make_node("ReduceMean", ["image"], ["colour"], axes=[2, 3], keepdims=0)]
    models.save_model(folder / "colour.onnx", mean, {"image": ["batch", 3, 8, 8]}, {"colour": ["batch", 3]})
    labels = {"task": "classify", "labels": ["red", "green", "blå"], "top_k": 1}
    return found | {
        "slow": {"path": "FP32.onnx", "before": "slow_hooks:obey"},
        "colour": {"path": "colour.onnx", "image": {}, "postprocess": labels},
    }


def picture(bgr: tuple[int, int, int], extension: str = ".jpg") -> bytes:
    return cv2.imencode(extension, np.full((20, 30, 3), bgr, np.uint8))[1].tobytes()


def inputs(wire, **arrays: np.ndarray) -> list:
    made = [wire.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
    for tensor, array in zip(made, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return made


def scrape(page: bytes) -> Callable[..., float]:
    """Reads /metrics with Prometheus' parser. The result sums the samples with a name and some labels."""
    samples = [
        sample for family in text_string_to_metric_families(page.decode()) for sample in family.samples
    ]

    def value(name: str, **labels: str) -> float:
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(found)

    return value


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
