import importlib.util
import os
import signal

import pytest
from hypothesis import settings

from trtpool.backends.driver import visible_gpus

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    reason = None
    if not visible_gpus():
        reason = "needs an NVIDIA GPU"
    elif not importlib.util.find_spec("pycuda"):
        reason = "needs PyCUDA: pip install '.[rtx]'"
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_address(tmp_path_factory):
    """No test touches the user's engines, or a pool that they are running."""
    os.environ["TRTPOOL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TRTPOOL_ADDRESS"] = f"ipc://{tmp_path_factory.mktemp('run')}/pool.sock"


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param
