"""Gateways while workers die, callers stall and the pool stops."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from scripts.kserve import http_cases
from tests.gateway.serving import all_models, inputs, serving, wait_until
from trtpool.config.gateway import split_endpoint

READY = ("/v2/health/ready", "/v2/models/slow/ready")


@pytest.fixture
def served(tmp_path):
    gateway = {"processes": 1, "timeout": 2, "max_pending": "1MiB"}
    with serving(tmp_path, {"slow": all_models(tmp_path)["slow"]}, gateway=gateway) as pool:
        yield pool


def ask(served, wire, x: np.ndarray) -> np.ndarray:
    with served.triton_client(wire) as client:
        return client.infer("slow", inputs(wire, x=x)).as_numpy("y")


def test_readiness_follows_the_worker_and_a_dead_gateway_is_replaced(served):
    status = served.client.status()
    os.kill(status["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: [served.request(path)[0] for path in READY] == [400, 400])
    assert served.request("/v2/health/live")[0] == 200
    wait_until(lambda: [served.request(path)[0] for path in READY] == [200, 200])

    os.kill(status["gateways"][0]["pid"], signal.SIGKILL)

    def answers() -> bool:
        with suppress(OSError):
            return served.request(READY[0])[0] == 200
        return False

    wait_until(answers)


def test_shutdown_finishes_requests_in_flight(served, wire, tmp_path):
    (started := tmp_path / "started").unlink(missing_ok=True)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask, served, wire, np.array([[0.5]], np.float32))
        wait_until(started.exists)
        os.kill(served.pool.pid, signal.SIGTERM)
        assert answer.result() == 0.5


def test_past_max_pending_requests_are_refused_until_there_is_room(served, wire, tmp_path):
    x = np.full((1, 200_000), 0.5, np.float32)
    (started := tmp_path / "started").unlink(missing_ok=True)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(ask, served, wire, x)
        wait_until(started.exists)
        with pytest.raises(InferenceServerException, match="max_pending"):
            ask(served, wire, x)
        assert first.result().shape == x.shape
    assert not ask(served, wire, x * 0).any()


def test_stalled_uploads_time_out_and_hold_up_nobody(served):
    def stall(size: int) -> socket.socket:
        path, text, _ = http_cases.infer("slow", [http_cases.tensor("x", shape=[1, size // 4], size=size)])
        lengths = f"Content-Length: {len(text) + size}\r\n{http_cases.JSON_LENGTH}: {len(text)}"
        connection = socket.create_connection(split_endpoint(served.endpoints["http"]), 20)
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: pool\r\n{lengths}\r\n\r\n".encode() + text + b"0")
        return connection

    stalled = [stall(30 << 20) for _ in range(20)]  # together, more than the gateway's share of the pool
    case = http_cases.infer(
        "slow", [http_cases.tensor("x", shape=[1, 1 << 16], size=1 << 18)], bytes(1 << 18)
    )
    assert http_cases.send(served.endpoints["http"], case)["status"] == 200
    for connection in stalled:
        with connection:
            assert b" 408 " in connection.recv(100)
