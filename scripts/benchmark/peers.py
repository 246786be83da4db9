"""Triton and Mosec, each serving a model under all the settings it is to be tried with."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from scripts.benchmark.peer_clients import TRITON_TYPES
from scripts.benchmark.rows import Row
from scripts.benchmark.runner import BATCH_SIZES, READY
from scripts.benchmark.server import HOST, Server, answers, free_port
from scripts.benchmark.triton import Triton, TritonModel
from scripts.benchmark.workload import CLASSES, Workload


class Setting(NamedTuple):
    data: str
    instances: int
    waits: bool
    """Up to 1 ms for more requests. Triton batches what is queued either way; Mosec only when it waits."""

    @property
    def model(self) -> str:
        return f"{self.data}_{self.instances}{'_waits' * self.waits}"

    def __str__(self) -> str:
        return f"{self.instances} instances{', 1 ms batch wait' * self.waits}"


def settings_for(peer: str, row: Row) -> list[Setting]:
    if peer == "mosec":
        return [Setting(row.samples, count, row.merges) for count in row.instances]
    eager = [Setting(row.samples, count, False) for count in row.instances]
    return [*eager, eager[0]._replace(waits=True)] if row.merges else eager


def start_triton(
    folder: Path, settings: Iterable[Setting], workloads: dict[str, Workload], runner: str
) -> Triton:
    source = Path(__file__).with_name("triton_model.py").read_text()
    models = {s.model: TritonModel(_triton_config(s, workloads[s.data], runner), source) for s in settings}
    options = [
        f"--model-load-thread-count={len(models)}",
        "--log-info=false",  # So that its log ends with the reason for a failure.
        "--http-thread-count=16",
        f"--backend-config=python,shm-growth-byte-size={32 << 20}",
    ]
    return Triton(folder, models, *options)


def _triton_config(setting: Setting, workload: Workload, runner: str) -> str:
    lines = [f"max_batch_size: {BATCH_SIZES[-1]}"]
    for name, array in workload.job(0).items():
        ragged = any(job[name].shape != array.shape for job in workload.jobs)
        dims = "dims: [-1] allow_ragged_batch: true" if ragged else f"dims: {list(array.shape[1:])}"
        lines.append(f'input {{ name: "{name}" data_type: TYPE_{TRITON_TYPES[array.dtype.name]} {dims} }}')
    kind, rank = "INT32" if workload.output == CLASSES else "FP32", workload.output_rank
    return "\n".join(
        [
            *lines,
            f'output {{ name: "{workload.output}" data_type: TYPE_{kind} dims: {[-1] * rank} }}',
            f"dynamic_batching {{ max_queue_delay_microseconds: {1000 * setting.waits} }}",
            # The runner opens the GPU itself.
            f"instance_group {{ count: {setting.instances} kind: KIND_CPU }}",
            f'parameters {{ key: "runner" value {{ string_value: {json.dumps(runner)} }} }}',
        ]
    )


class Mosec(Server):
    def __init__(self, folder: Path, settings: Iterable[Setting], runner: str) -> None:
        routes = [(s.model, s.instances, BATCH_SIZES[-1] // 2 if s.waits else 1, runner) for s in settings]
        self._workers = sum(route[1] for route in routes)
        self.port = free_port()
        self.http = f"{HOST}:{self.port}"
        options = f"--address {HOST} --port {self.port} --timeout 30000 --max-request-size {1 << 28}"
        command = [sys.executable, "-m", "scripts.benchmark.mosec_server", *options.split()]
        command += ["--path", folder / "mosec", "--log-level", "warning"]
        super().__init__(command, folder / "mosec.log", {"ROUTES": json.dumps(routes)})

    def is_ready(self) -> bool:
        return self.output().count(READY) >= self._workers and answers(self.port, "/")
