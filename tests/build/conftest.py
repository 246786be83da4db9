import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from trtpool.cli import main


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, with an empty cache of its own beside it."""
    folder = tmp_path / "modèles de test"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRTPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    return folder


@pytest.fixture
def trtpool(here, request):
    """Runs a command, and returns what it printed. `fails=True` expects an error without a traceback."""

    def invoke(*arguments, fails=False):
        if request.node.get_closest_marker("gpu"):  # A CUDA context must not outlive its command.
            ended = subprocess.run(
                [sys.executable, "-m", "trtpool", *arguments], capture_output=True, text=True
            )
            code, said = ended.returncode, ended.stdout + ended.stderr
        else:
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            code, said = result.exit_code, result.output
        assert code in ((1, 2) if fails else (0,)) and "Traceback" not in said, said
        return said

    return invoke
