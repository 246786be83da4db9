import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def script():
    def run(name, *arguments):
        command = [sys.executable, "-m", f"scripts.{name}", *map(str, arguments)]
        return subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240
        )

    return run
