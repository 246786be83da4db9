"""Runs the real Triton server that NVIDIA ships in its `nvidia-pytriton` wheel.

The wheel has the Python backend only, and that backend returns empty outputs under NumPy 2. So it lives
in a Python 3.12 environment of its own, whose interpreter TRITON_PYTHON names; see docs/bench.md.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from scripts.benchmark.server import HOST, REPOSITORY, Server, answers, free_port

_DESCRIBE_PYTHON = """
import importlib.metadata, json, sys, sysconfig
site = str(importlib.metadata.distribution("nvidia-pytriton").locate_file(""))
libraries = sysconfig.get_config_var("LIBDIR")
print(json.dumps([sysconfig.get_python_version(), sys.base_prefix, libraries, site, sys.path]))
"""


class TritonModel(NamedTuple):
    config: str
    """config.pbtxt, without `name` and `backend`."""
    source: str
    """model.py."""


class Triton(Server):
    """Serves `models` from `folder`, on loopback, at `self.http` and `self.grpc` (HOST:PORT)."""

    grace = 0.0  # Its orderly exit takes seconds, and `stop` removes what it leaves behind.

    def __init__(self, folder: Path, models: Mapping[str, TritonModel], *options: str) -> None:
        if "TRITON_PYTHON" not in os.environ:
            raise RuntimeError(f"TRITON_PYTHON is not set. {__doc__}")
        version, python, libraries, site, path = json.loads(
            subprocess.check_output([os.environ["TRITON_PYTHON"], "-I", "-c", _DESCRIBE_PYTHON])
        )
        home = Path(site, "pytriton/tritonserver")
        folder = folder.absolute()
        _write_backend(home, version, folder / "backends/python")
        _write_models(models, folder / "models", [str(REPOSITORY), *path])

        self.port, grpc_port = free_port(), free_port()
        self.http, self.grpc = f"{HOST}:{self.port}", f"{HOST}:{grpc_port}"
        self.shm_prefix = f"triton_{os.getpid()}_{self.port}_"
        command = [
            home / "bin/tritonserver",
            f"--model-repository={folder / 'models'}",
            f"--backend-directory={folder / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self.shm_prefix}",
            f"--http-address={HOST}",
            f"--http-port={self.port}",
            f"--grpc-address={HOST}",
            f"--grpc-port={grpc_port}",
            "--allow-metrics=false",
            "--disable-auto-complete-config",
            *options,
        ]
        search = [
            f"{site}/nvidia_pytriton.libs",
            f"{python}/lib",
            libraries,
            os.environ.get("LD_LIBRARY_PATH"),
        ]
        # The embedded Python looks for its standard library beside the first python3 on PATH.
        env = {
            "LD_LIBRARY_PATH": ":".join(filter(None, search)),
            "PATH": f"{python}/bin:{os.environ['PATH']}",
        }
        super().__init__(command, folder / "triton.log", env)

    def is_ready(self) -> bool:
        return answers(self.port, "/v2/health/ready")

    def stop(self) -> None:
        super().stop()
        for region in Path("/dev/shm").glob(f"{self.shm_prefix}*"):
            region.unlink(missing_ok=True)


def _write_backend(home: Path, version: str, backend: Path) -> None:
    shutil.copytree(home / "backends/python", backend, dirs_exist_ok=True)
    stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
    Path(shutil.copy(stub, backend)).chmod(0o755)


def _write_models(models: Mapping[str, TritonModel], repository: Path, path: list[str]) -> None:
    shutil.rmtree(repository, ignore_errors=True)
    preamble = f"import sys; sys.path[:0] = {path!r}\n"  # The embedded Python ignores virtual environments.
    for name, model in models.items():
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(f'name: "{name}"\nbackend: "python"\n{model.config}')
        (repository / name / "1/model.py").write_text(preamble + model.source)
