import contextlib

import pytest

from tests import models
from tests.pool.serving import Served
from trtpool import Pool

ON_BOTH = ["affine", "wide", "mean", "fixed", "single", "tokens", "rescale", "by_size", "types"]
CPU_ONLY = ["quantized", "nonzero", "lookup"]


@pytest.fixture(scope="session")
def devices(device):
    return "cpu" if device == "cpu" else [0]


@pytest.fixture(scope="session")
def zoo(devices, tmp_path_factory):
    """One pool with every tiny model, on a private socket and on TCP."""
    folder = tmp_path_factory.mktemp("zoo")
    entries = {name: models.entry(folder, name) for name in ON_BOTH + (CPU_ONLY if devices == "cpu" else [])}
    entries["padded"] = models.entry(folder, "tokens", pad=True)
    entries["odd_names"] = {
        "path": str(models.save(folder, "tokens", rename={"ids": "input.1", "mask": "437"})),
        "shapes": {437: models.SHAPES["tokens"]["ids"]},
    }
    config = {"models": entries, "devices": devices, "workers_per_device": 2, "listen": "tcp://127.0.0.1:0"}
    with Pool(config) as pool:
        yield pool


def _servers(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:

        def serve(start=Served.start, **settings):
            pool = Served(tmp_path_factory.mktemp("pool"), **settings)
            cleanup.callback(pool.close)
            return start(pool)

        yield serve


@pytest.fixture
def serve(tmp_path_factory):
    """Starts pools that end with the test."""
    yield from _servers(tmp_path_factory)


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    yield from _servers(tmp_path_factory)
