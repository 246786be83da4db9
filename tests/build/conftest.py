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
    return folder


@pytest.fixture
def trtpool(here):
    """Runs a command, and returns what it printed. `fails=True` expects an error without a traceback."""

    def invoke(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return invoke
