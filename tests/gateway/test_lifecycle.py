"""Gateways while workers die, callers stall and the pool stops."""

import json
import os
import queue
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from scripts.benchmark.server import answers, free_port
from scripts.kserve import http_cases
from tests.gateway.serving import Served, all_models, inputs, serving, wait_until
from trtpool import Pool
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


def begin_upload(served, size: int) -> socket.socket:
    """A connection on which all has been sent but the tensor's bytes, and whose request has begun."""
    path, text, _ = http_cases.infer("slow", [http_cases.tensor("x", shape=[1, size // 4], size=size)])
    lengths = f"Content-Length: {len(text) + size}\r\n{http_cases.JSON_LENGTH}: {len(text)}"
    headers = f"Host: pool\r\nExpect: 100-continue\r\n{lengths}"
    connection = socket.create_connection(split_endpoint(served.endpoints["http"]), 20)
    connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + text)
    assert b" 100 " in connection.recv(100)
    return connection


def status_of(endpoint: str, path: str) -> int | None:
    try:
        return http_cases.send(endpoint, http_cases.Case(path))["status"]
    except OSError:
        return None


def test_a_loading_pool_is_live_but_not_ready(tmp_path):
    slow = all_models(tmp_path)["slow"]
    with (tmp_path / "slow_hooks.py").open("a") as hooks:
        hooks.write("while not Path(__file__).with_name('go').exists(): time.sleep(0.02)")
    endpoint = f"127.0.0.1:{(port := free_port())}"
    pool = Pool({"folder": tmp_path, "devices": "cpu", "http": endpoint, "models": {"slow": slow}})
    with closing(pool), ThreadPoolExecutor() as threads:
        starting = threads.submit(pool.start)
        try:
            wait_until(lambda: status_of(endpoint, "/v2/health/live") == 200)
            assert [status_of(endpoint, path) for path in (*READY, "/v2/models/slow")] == [400, 400, 503]
            assert answers(port, "/metrics")
        finally:
            (tmp_path / "go").touch()
        starting.result()
        assert [status_of(endpoint, path) for path in READY] == [200, 200]


def test_an_open_connection_sees_the_models_of_a_reload(tmp_path, wire):
    models, file = all_models(tmp_path), tmp_path / "pool.yaml"
    settings = {"devices": "cpu", "http": "127.0.0.1:0", "grpc": "127.0.0.1:0", "gateway": {"processes": 1}}
    file.write_text(json.dumps({**settings, "models": {"m": models["INT8"], "old": models["INT8"]}}))
    with Pool(file) as pool, pool.client() as own:
        served = Served(pool, own, own.status()["endpoints"])
        with served.triton_client(wire) as client:
            assert client.infer("m", inputs(wire, x=np.ones((1, 1), np.int8))).as_numpy("y") == 1
            file.write_text(json.dumps({**settings, "models": {"m": models["FP64"]}}))
            own.reload()
            assert not client.is_model_ready("old")
            assert client.infer("m", inputs(wire, x=np.full((1, 1), 0.1))).as_numpy("y") == 0.1


def test_a_caller_that_hangs_up_cancels_its_job(served):
    def counters() -> dict:
        return served.client.status()["models"]["slow"]

    with begin_upload(served, 4) as connection:
        connection.sendall(np.float32(1).tobytes())
        wait_until(lambda: counters()["running_jobs"])
    wait_until(lambda: counters()["jobs_failed"] == {"Cancelled": 1})


def test_shutdown_finishes_an_upload(served):
    with begin_upload(served, 1 << 17) as connection:
        os.kill(served.pool.pid, signal.SIGTERM)
        wait_until(lambda: status_of(served.endpoints["http"], "/v2") is None)
        connection.sendall(bytes(1 << 17))
        assert b" 200 " in connection.recv(100)


def test_shutdown_answers_a_stream_and_then_ends_it(served, tmp_path):
    wire, events = tritonclient.grpc, queue.Queue()
    (started := tmp_path / "started").unlink(missing_ok=True)
    with served.triton_client(wire) as client:
        client.start_stream(lambda result, error: events.put(error or result))
        client.async_stream_infer("slow", inputs(wire, x=np.array([[0.5]], np.float32)))
        wait_until(started.exists)
        os.kill(served.pool.pid, signal.SIGTERM)
        assert events.get(timeout=20).as_numpy("y") == 0.5
        assert "the pool is shutting down" in str(events.get(timeout=20))


def test_readiness_follows_the_worker_and_a_dead_gateway_is_replaced(served):
    status = served.client.status()
    os.kill(status["workers"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: [served.request(path)[0] for path in READY] == [400, 400])
    assert served.request("/v2/health/live")[0] == 200
    wait_until(lambda: [served.request(path)[0] for path in READY] == [200, 200])

    os.kill(status["gateways"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: served.client.status()["gateways"][0]["pid"] != status["gateways"][0]["pid"])
    wait_until(lambda: status_of(served.endpoints["http"], READY[0]) == 200)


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
    stalled = [
        begin_upload(served, 30 << 20) for _ in range(20)
    ]  # together, more than the gateway's share of the pool
    case = http_cases.infer(
        "slow", [http_cases.tensor("x", shape=[1, 1 << 16], size=1 << 18)], bytes(1 << 18)
    )
    assert http_cases.send(served.endpoints["http"], case)["status"] == 200
    for connection in stalled:
        with connection:
            assert b" 408 " in connection.recv(100)
