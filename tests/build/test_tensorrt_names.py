"""TRTPOOL_TEST_BINDINGS names files that scripts/list_tensorrt_names.py wrote for other bindings."""

import json
import os
from pathlib import Path

import pytest

from scripts import check_tensorrt_names as names

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module")
def installed():
    return {"RTX": names.installed_names()}


def test_every_name_exists_in_the_installed_library(installed):
    checked, missing = names.check(installed)
    assert missing == []
    assert {
        "context.execute_async_v3",
        "builder.build_serialized_network",
        "callback.notify_shape",
    } <= checked


def test_every_name_exists_in_tensorrt_10_and_11(installed):
    files = os.environ.get("TRTPOOL_TEST_BINDINGS") or pytest.skip("TRTPOOL_TEST_BINDINGS is not set")
    others = {file: json.loads(Path(file).read_text()) for file in files.split(os.pathsep)}
    assert names.check(installed | others)[1] == []


def test_removed_and_misspelt_names_are_caught(installed, tmp_path):
    (tmp_path / "old.py").write_text(
        "trt = flavour.library()\n"
        "trt.BuilderFlag.FP16\n"
        "context.execute_async_v2()\n"
        "class Monitor(trt.IProgressMonitor):\n"
        "    def phase_begin(self): ...\n"
    )
    lacking = [line.rpartition(" ")[2] for line in names.check(installed, tmp_path)[1]]
    assert lacking == ["trt.BuilderFlag.FP16", "context.execute_async_v2", "callback.phase_begin"]
