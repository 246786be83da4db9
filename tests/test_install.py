"""The package as users get it: installed outside the checkout, it serves a job.

Its dependencies come from this environment, so that nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import models

ROOT = Path(__file__).parents[1]

JOB = """
import json, trtpool
model = {"path": "affine.onnx", "after": "where:am_i"}
with trtpool.Pool({"devices": "cpu", "models": {"affine": model}}) as pool, pool.client() as client:
    result = client.infer([[0.0, 1.0, 2.0, 3.0]])
print(json.dumps({"y": result["y"].tolist(), "worker": result["package"].item(), "client": trtpool.__file__}))
"""
HOOK = """
import trtpool
def am_i(outputs):
    return {**outputs, "package": [trtpool.__file__]}
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # By way of the sdist.
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "-m", "The package", cwd=source)
    return f"git+{source.as_uri()}"


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_is_complete_and_serves_a_job(package, tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "trtpool", source / "trtpool")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    expected = files_of(source / "trtpool")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(source))
    shutil.rmtree(source)
    assert files_of(site / "trtpool") == expected

    work.mkdir()
    models.save(work, "affine")
    (work / "where.py").write_text(HOOK)
    outside = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    installed = str(site / "trtpool" / "__init__.py")
    answer = json.loads(run(sys.executable, "-c", JOB, **outside))
    assert answer == {"y": [[1, 3, 5, 7]], "worker": installed, "client": installed}
    assert "serve" in run(site / "bin" / "trtpool", "--help", **outside)
