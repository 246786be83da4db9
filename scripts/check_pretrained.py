"""Serve real models through `trtpool serve`, and compare every answer with FP32 ONNX Runtime.

Each model is served by one worker and then by two, and both pools must shut down cleanly. Afterwards
the start from a warm cache is timed. Exits 1 if any check fails.

    python scripts/check_pretrained.py                      # every part, on GPU 0
    python scripts/check_pretrained.py --devices cpu detr   # one part, with no GPU
"""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import pretrained_models as models
import yaml
from filelock import FileLock

from trtpool import PoolClient, PoolError
from trtpool.tensors import Tensors

TEXT_SHAPES = {"input_ids": {"min": [1, 1], "opt": [32, 128], "max": [64, 256]}}
PARTS: dict[str, dict[str, Any]] = {
    "resnet": {"path": "resnet.onnx", "precision": "fp16"},
    "minilm": {"path": "minilm.onnx", "precision": "fp16", "shapes": TEXT_SHAPES},
    "detr": {"path": "detr.onnx", "max_batch": 2},
    "unet": {"path": "unet.onnx"},
    # TensorRT-RTX 1.6 builds no INT8 convolution, so the served ResNet has only its last layer in INT8.
    "int8": {
        "path": "resnet.onnx",
        "precision": "int8",
        "samples": "calibration.npy",
        "keep_fp32": ["Conv"],
        "max_batch": 8,
    },
}
MAX_ERROR, MAX_INT8_ERROR = 0.01, 0.1
CONFIDENT = 0.5


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Run:
    folder: Path
    weights: Path | None
    devices: str

    def model(self, part: str) -> Path:
        """The part's ONNX file, exported on first use."""
        path = self.folder / PARTS[part]["path"]
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                getattr(models, f"write_{path.stem}")(path, self.weights)
        return path

    def jobs(self, part: str) -> list[Tensors]:
        if part == "minilm":
            return models.sentences(self.folder)
        if part == "detr":
            return [{"pixel_values": batch} for batch in np.split(models.photos(480)[:3], [1])]
        if part == "unet":
            return [{"input": photo[None, :, :, :565]} for photo in models.photos(584)[-2:]]
        return [{"input": batch} for batch in np.split(models.photos(224), [1, 4])]

    @contextmanager
    def serve(self, part: str, workers: int) -> Iterator[tuple[PoolClient, float]]:
        """A client of a new pool, and the seconds that the pool took to be ready."""
        address, config = f"ipc://{self.folder}/{part}.sock", self.folder / f"{part}.yaml"
        devices = "cpu" if self.devices == "cpu" else [int(self.devices)]
        pool = {"listen": address, "devices": devices, "workers_per_device": workers}
        config.write_text(yaml.safe_dump(pool | {"models": {part: PARTS[part]}}))
        log = self.folder / f"{part}.log"
        command = [sys.executable, "-m", "trtpool", "serve", "--config", config]
        environment = os.environ | {"TRTPOOL_CACHE": str(self.cache(part))}
        started = time.monotonic()
        with (
            log.open("w") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment) as process,
        ):
            try:
                if process.stdout.readline():  # The ready line, or nothing if it ended.
                    seconds = time.monotonic() - started
                    with PoolClient(address) as client:
                        yield client, seconds
            finally:
                process.terminate()
        said = log.read_text()
        codes = re.findall(r"exited with code (-?\d+)", said)
        if process.returncode or codes != ["0"] * workers:
            raise Failed(f"serve exited with {process.returncode}, its workers with {codes}:\n{said[-1500:]}")

    def cache(self, part: str) -> Path:
        return self.folder / f"{part}-cache"


def reference(model: Path, jobs: list[Tensors]) -> list[Tensors]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or INT8 overflows without VNNI.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, job), strict=True)) for job in jobs]


def compare(part: str, jobs: list[Tensors], got: list[Tensors], wanted: list[Tensors]) -> str:
    """The figures in words. Raises Failed if they miss the mark."""
    figures, passed = [], True
    for name in wanted[0]:
        pairs = [(a[name], b[name]) for a, b in zip(got, wanted, strict=True)]
        if any(a.shape != b.shape for a, b in pairs):
            raise Failed(f"{name} has the shapes {[a.shape for a, _ in pairs]}")
        error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        figures.append(f"{name} {pairs[0][0].shape} off by {error:.3%}")
        passed &= error <= (MAX_INT8_ERROR if part == "int8" else MAX_ERROR)
    if part in ("resnet", "int8"):
        a, b = (np.concatenate([result["output"] for result in side]) for side in (got, wanted))
        # Most of the photos show no ImageNet class, and between near ties any rounding decides.
        sure = np.exp(b - b.max(1, keepdims=True)).sum(1) < 1 / CONFIDENT
        same = (a.argmax(1) == b.argmax(1))[sure]
        figures.append(f"same top-1 on {same.sum()} of the {sure.sum()} that FP32 is confident of")
        passed &= sure.any() and same.mean() >= (0.95 if part == "int8" else 1)
    if part == "minilm":
        a, b = (np.concatenate(list(map(_embeddings, jobs, side))) for side in (got, wanted))
        figures.append(f"lowest cosine {(cosine := (a * b).sum(1).min()):.6f}")
        passed &= cosine >= 0.999
    if not passed:
        raise Failed(", ".join(figures))
    return ", ".join(figures)


def _embeddings(job: Tensors, result: Tensors) -> np.ndarray:
    pooled = (result["last_hidden_state"] * job["attention_mask"][..., None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def check(run: Run, part: str) -> None:
    model = run.model(part)
    if part == "int8":
        crops = np.random.default_rng(0).permutation(models.photos(224, crops=4, seed=1))
        np.save(run.folder / "calibration.npy", crops)
        if run.devices == "cpu":  # A pool on the CPU ignores `precision`.
            say(part, int8_in_onnx_runtime(run, model))
            return
    jobs = run.jobs(part) * 4  # Enough at once to be merged, and to reach both workers.
    wanted = reference(model, run.jobs(part)) * 4
    shutil.rmtree(run.cache(part), ignore_errors=True)
    for workers in (1, 2):
        with run.serve(part, workers) as (client, seconds):
            got = [future.result() for future in [client.submit(job, timeout=120) for job in jobs]]
            say(part, f"{workers} worker(s), ready in {seconds:.1f} s: {compare(part, jobs, got, wanted)}")
            spec = client.models()[part]
        say(part, f"{workers} worker(s) exited 0")
        if part != "unet" and not spec.merge:
            raise Failed(f"its jobs are not batched: {spec.verdict}")


def int8_in_onnx_runtime(run: Run, model: Path) -> str:
    """The quantized graph's accuracy, on other parts of the photos than it was calibrated on."""
    from trtpool.build import int8, onnx_file

    calibration = np.load(run.folder / "calibration.npy")
    jobs = [{"input": batch} for batch in np.split(models.photos(224, crops=10, seed=2), 15)]
    with tempfile.TemporaryDirectory() as scratch:
        quantized = Path(scratch, "int8.onnx")
        int8.write_int8(
            onnx_file.load(model), ({"input": b} for b in np.split(calibration, 6)), (), quantized
        )
        return "in ONNX Runtime, " + compare("int8", jobs, reference(quantized, jobs), reference(model, jobs))


def time_second_start(run: Run, part: str) -> None:
    def snapshot() -> dict[Path, int]:
        return {file: file.stat().st_mtime_ns for file in run.cache(part).glob("*/*/*")}

    before, times = snapshot(), []
    for _ in range(2):
        with run.serve(part, 1) as (client, seconds):
            times.append(f"{seconds:.2f} s")
            sizes = client.models()[part].batch_sizes
    changed = [file.name for file, stamp in snapshot().items() if before.get(file) != stamp]
    say(
        part,
        f"from the cache, with {len(sizes)} batch sizes up to {sizes[-1]}, ready in {' and '.join(times)}",
    )
    if changed:
        raise Failed(f"a start from the cache wrote {changed}")


def say(part: str, text: str) -> None:
    print(f"{part:7} {text}", flush=True)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--devices", default="0", help="A GPU's number, or cpu.")
@click.option("--weights", type=click.Path(exists=True, path_type=Path), help="From pretrained_models.py.")
@click.option("--folder", type=Path, help="Keeps the ONNX files for the next run.")
@click.option("--export-only", is_flag=True, help="Write the ONNX files, and serve nothing.")
@click.option("--at-once", default=1, help="Parts run together. Many CUDA contexts slow each other's exit.")
def main(
    parts: tuple[str, ...],
    devices: str,
    weights: Path | None,
    folder: Path | None,
    export_only: bool,
    at_once: int,
) -> None:
    parts = parts or tuple(PARTS)
    run = Run((folder or Path(tempfile.gettempdir(), "trtpool-pretrained")).absolute(), weights, devices)
    run.folder.mkdir(parents=True, exist_ok=True)
    failed = set()

    def report(part: str, error: BaseException | None) -> None:
        if error:
            say(part, f"FAILED: {error if isinstance(error, Failed | PoolError) else repr(error)}")
            failed.add(part)

    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as executor:
        futures = {executor.submit(Run.model if export_only else check, run, part): part for part in parts}
        for future in as_completed(futures):
            report(futures[future], future.exception())
    for part in sorted(set() if export_only else {"resnet", "minilm"}.intersection(parts) - failed):
        try:
            time_second_start(run, part)
        except Failed as error:
            report(part, error)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
