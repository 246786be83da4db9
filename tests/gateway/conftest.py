from collections.abc import Iterator
from pathlib import Path

import pytest
import tritonclient.grpc
import tritonclient.http

from tests.gateway.serving import Served, all_models, serving


@pytest.fixture(scope="session")
def served(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    folder: Path = tmp_path_factory.mktemp("gateway")
    with serving(folder, all_models(folder), gateway={"processes": 2, "max_body": "32MiB"}) as pool:
        yield pool


@pytest.fixture(params=["http", "grpc"])
def wire(request: pytest.FixtureRequest):
    """tritonclient's module for one of the two protocols."""
    return getattr(tritonclient, request.param)


@pytest.fixture
def triton_client(served: Served, wire):
    with served.triton_client(wire) as client:
        yield client
