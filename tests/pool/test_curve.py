import shutil
import sys
from pathlib import Path

import pytest

from tests.pool.serving import run

ISOLATE = ["unshare", "--map-root-user", "--net"]


def test_curve_between_two_network_namespaces(tmp_path):
    has_tools = shutil.which("unshare") and shutil.which("ip")
    if not has_tools or run(*ISOLATE, "ip", "link", "add", "type", "veth").returncode:
        pytest.skip("needs `unshare`, `ip` and the right to make network namespaces")
    tests = Path(__file__).with_name("across_namespaces.py")
    inner = run(*ISOLATE, sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "in", tests)
    assert inner.returncode == 0, inner.stdout
