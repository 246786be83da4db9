"""Time the two servers' own work: tritonclient callers against a model that does next to nothing.

    python -m scripts.kserve.speed [--callers 8] [--seconds 3]

Where the callers share the cores with the server, they limit the rate, so CPU time per request is shown too.
"""

import importlib
import multiprocessing
import tempfile
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path

import click
import numpy as np
import psutil
from onnx import helper

from scripts.benchmark.triton import Triton
from scripts.kserve import models
from trtpool import Pool

SHAPES = {"64 B": (1, 16), "602 kB": (1, 3 * 224 * 224), "19 MB": (32, 3 * 224 * 224)}


def call_for(seconds: float, wire: str, endpoint: str, shape: tuple[int, int]) -> int:
    library = importlib.import_module(f"tritonclient.{wire}")
    x = np.random.default_rng().random(shape, np.float32)
    tensor = library.InferInput("x", shape, "FP32").set_data_from_numpy(x)
    count, end = 0, time.monotonic() + seconds
    with library.InferenceServerClient(endpoint) as client:
        while time.monotonic() < end:
            assert (client.infer("first", [tensor]).as_numpy("y") == x[:, :1]).all()
            count += 1
    return count


def cpu_seconds(pid: int) -> float:
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in (root, *root.children(recursive=True)))


def measure(name: str, pid: int, endpoints: Mapping[str, str], callers: int, seconds: float) -> None:
    with multiprocessing.get_context("spawn").Pool(callers) as processes:
        for wire, (size, shape) in product(("http", "grpc"), SHAPES.items()):
            for duration in (0.5, seconds):  # the first pass warms up
                started, used = time.monotonic(), cpu_seconds(pid)
                count = sum(
                    processes.starmap(call_for, [(duration, wire, endpoints[wire], shape)] * callers, 1)
                )
            rate, cost = count / (time.monotonic() - started), (cpu_seconds(pid) - used) / count
            click.echo(f"{name:8}{wire:5}{size:>7}{rate:9,.0f} requests/s{cost * 1e6:9,.0f} µs of CPU each")


@click.command(help=__doc__)
@click.option("--callers", default=8, help="Client processes, each with one request in flight.")
@click.option("--seconds", default=3.0, help="Time for each figure.")
@click.option("--instances", default=1, help="Triton's model instances.")
def main(callers: int, seconds: float, instances: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = f"instance_group {{ kind: KIND_CPU count: {instances} }} dynamic_batching {{}}"
        answer = "utils.Tensor('y', given['x'].as_numpy()[:, :1].copy())"
        model = models.triton_model(answer, "FP32", {"x": [-1]}, {"y": [1]}, settings)
        with Triton(folder, {"first": model}) as triton:
            measure(
                "Triton", triton.process.pid, {"http": triton.http, "grpc": triton.grpc}, callers, seconds
            )

        nodes = [
            helper.make_node("Constant", [], ["zero"], value_ints=[0]),
            helper.make_node("Gather", ["x", "zero"], ["y"], axis=1),
        ]
        models.save_model(folder / "first.onnx", nodes, {"x": ["batch", "n"]}, {"y": ["batch", 1]})
        first = {"path": folder / "first.onnx", "max_batch": models.MAX_BATCH}
        config = {"devices": "cpu", "http": "127.0.0.1:0", "grpc": "127.0.0.1:0", "models": {"first": first}}
        with Pool(config) as pool, pool.client() as client:
            measure("trtpool", pool.pid, client.status()["endpoints"], callers, seconds)


if __name__ == "__main__":
    main()
