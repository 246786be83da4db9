"""Runs `on_cluster.py` where Ray can reach nothing, and nothing can reach it.

No setting confines Ray Serve to loopback: each replica opens a gRPC port on every interface.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# The process namespace ends whatever Ray leaves running.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATE += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def test_serve_and_data_on_a_two_node_cluster(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare`, `ip` and the right to make namespaces")
    # Even with usage statistics off, Ray asks cloud metadata services where it runs unless this file exists.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is 127.0.0.1
        "CUDA_VISIBLE_DEVICES": "",
    }
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "--basetemp",
        tmp_path / "work",
        "tests/ray/on_cluster.py",
    ]
    inner = subprocess.run(
        [*ISOLATE, *tests], cwd=Path(__file__).parents[2], env=os.environ | settings, timeout=240
    )
    assert inner.returncode == 0
