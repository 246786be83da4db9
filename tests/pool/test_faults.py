"""Workers die, hang and run out of memory. No innocent job may fail, and the pool must heal."""

import os
import signal
import socket
import threading

import numpy as np
import psutil
import pytest

from scripts.stress import watch
from tests import models
from tests.models import rows
from tests.pool.hooks import Act, job
from tests.pool.serving import PATIENCE, assert_right, hooked, is_gone, until
from trtpool import JobError, PoolClient, UnavailableError, WorkerCrashError


@pytest.fixture(scope="module")
def two_workers(serve_for_module, devices, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    entries = {"m": hooked(folder), "wide": models.entry(folder, "wide")}
    return serve_for_module(devices=devices, workers_per_device=2, models=entries)


@pytest.fixture
def pool(two_workers):
    two_workers.heal()
    return two_workers


@pytest.fixture
def bystander(pool):
    """Another client, whose split jobs in shared memory must all come out right during the test."""
    done, outcomes = threading.Event(), []

    def work():
        with PoolClient(pool.address) as client:
            while not done.wait(0.005):
                x = rows(20, 3, 32, 32, seed=len(outcomes))
                future = client.submit(x, model="wide")
                outcomes.append(future.exception(PATIENCE) or np.array_equal(future.result()["y"], -x))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    until(lambda: outcomes)
    yield
    seen = len(outcomes)
    until(lambda: len(outcomes) > seen)
    done.set()
    thread.join()
    assert set(outcomes) == {True}


def among_innocents(client, x):
    """Submits `x` in the middle of other jobs, checks those, and returns its future."""
    jobs = [rows(1, seed=seed) for seed in range(40)]
    futures = [client.submit(batch, model="m") for batch in (*jobs[:20], x, *jobs[20:])]
    suspect = futures.pop(20)
    for future, batch in zip(futures, jobs, strict=True):
        assert_right(future, batch)
    return suspect


def restarts(pool):
    return pool.client.status()["restarts"]


@pytest.mark.parametrize(
    ("blow", "reason"),
    [
        (signal.SIGKILL, "SIGKILL"),
        (signal.SIGSTOP, "stopped by a signal"),
        (signal.SIGRTMIN + 1, f"signal {signal.SIGRTMIN + 1}"),
    ],
)
def test_a_lost_workers_jobs_run_again(pool, bystander, blow, reason):
    before, retries = restarts(pool), pool.stats()["retries"]
    held = pool.hold()
    os.kill(held.pid, blow)
    until(lambda: is_gone(held.pid))
    held.finish()
    pool.heal(before + 1)
    assert pool.stats()["retries"] == retries + 1
    assert any(reason in str(error) for error in pool.workers("last_error"))


def test_a_job_that_kills_its_workers_fails_alone(pool, bystander):
    with pytest.raises(WorkerCrashError, match="SIGKILL"):
        among_innocents(pool.client, job(Act.CRASH)).result(PATIENCE)


@pytest.mark.parametrize(
    ("act", "message"),
    [(Act.EXHAUST_HOST, "MemoryError"), (Act.EXHAUST_GPU, "OUT_OF_MEMORY"), (Act.RAISE_ODD_TEXT, "caf")],
)
def test_a_harmless_failure_costs_one_job_and_no_worker(pool, device, act, message):
    if act == Act.EXHAUST_GPU and device == "cpu":
        pytest.skip("needs an NVIDIA GPU")
    pids = pool.workers()
    with pytest.raises(JobError, match=message):
        among_innocents(pool.client, job(act)).result(PATIENCE)
    assert pool.workers() == pids


@pytest.mark.gpu
def test_an_illegal_address_fails_no_innocent_job(serve):
    pool = serve(devices=[0], workers_per_device=2)
    among_innocents(pool.client, job(Act.RUIN_CUDA)).exception(PATIENCE)
    until(lambda: among_innocents(pool.client, rows(1)).result(PATIENCE) and restarts(pool))
    assert any(pool.workers("last_error"))
    pool.heal()

    with pytest.raises(WorkerCrashError):
        among_innocents(pool.client, job(Act.RUIN_CUDA_AND_RAISE)).result(PATIENCE)
    pool.heal()
    assert_right(among_innocents(pool.client, x := rows(1)), x)


@pytest.mark.gpu
def test_a_lane_that_runs_out_of_gpu_memory_loses_no_job(serve, tmp_path):
    """It takes all of the GPU's memory for a moment."""
    pool = serve(devices=[0], models={"m": hooked(tmp_path), "wide": models.entry(tmp_path, "wide")})
    pool.client.infer(job(Act.HOARD_GPU), model="m")
    x = rows(8, 3, 640, 640)  # Larger than any batch so far, so the lane's buffers must grow.
    assert np.array_equal(pool.client.submit(x, model="wide").result(PATIENCE)["y"], -x)
    assert "OUT_OF_MEMORY" in pool.workers("last_error")[0]


def test_a_job_that_hangs_its_workers_fails_alone(serve):
    pool = serve(workers_per_device=2, timeouts={"hang": 1})
    with pytest.raises(WorkerCrashError, match=r"timeouts\.hang"):
        among_innocents(pool.client, job(Act.HANG)).result(PATIENCE)


def test_a_worker_that_cannot_come_back_is_retired_while_the_rest_serve(serve):
    pool = serve(workers_per_device=2)
    first, second = pool.workers()
    (pool.folder / "affine.onnx").write_bytes(b"not a model")
    os.kill(first, signal.SIGKILL)
    until(lambda: pool.workers("state") == ["retired", "ready"])
    assert "affine.onnx has changed" in pool.workers("last_error")[0]
    assert_right(pool.client.submit(x := rows(3)), x)

    held = pool.hold()
    os.kill(second, signal.SIGKILL)
    until(lambda: not pool.client.status()["ready"])
    for future in (lambda: held.future, lambda: pool.client.submit(x)):
        with pytest.raises(UnavailableError, match="no worker can start"):
            future().result(PATIENCE)

    models.save(pool.folder, "affine")
    pool.client.reload()
    assert_right(pool.client.submit(x), x)


def test_a_pool_that_runs_out_of_descriptors_recovers(serve):
    pool = serve()
    (worker,), supervisor = pool.workers(), psutil.Process(pool.process.pid)
    plenty = supervisor.rlimit(psutil.RLIMIT_NOFILE)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (3, plenty[1]))
    os.kill(worker, signal.SIGKILL)
    with socket.socket(socket.AF_UNIX) as newcomer:
        newcomer.connect(str(pool.folder / "pool.sock"))
        until(lambda: "cannot accept" in pool.log and "open files" in str(pool.workers("last_error")))
    supervisor.rlimit(psutil.RLIMIT_NOFILE, plenty)
    with PoolClient(pool.address) as client:
        assert_right(client.submit(x := rows(5000)), x)
    assert pool.log.count("cannot accept") < 20


def test_memory_and_descriptors_stay_flat_over_random_shapes(pool):
    """GPU memory is read for the whole device, so this wants the GPU to itself."""
    random, readings = np.random.default_rng(0), []
    source = rows(10, 3, 64, 64)
    for _ in range(20):
        jobs = [source[:n, :, :h, :w] for n, h, w in random.integers(1, [11, 65, 65], (500, 3))]
        for x, result in zip(jobs, pool.client.map(jobs, model="wide", window=32), strict=True):
            assert np.array_equal(result["y"], -x)
        readings.append(watch.read(pool.client.status(), [os.getpid()]))
    assert list(watch.growth(readings)) == []
