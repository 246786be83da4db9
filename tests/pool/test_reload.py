"""Changing a running pool."""

import os
import signal
import time

import psutil
import pytest
from numpy.testing import assert_array_equal

from tests import models
from tests.build import graphs
from tests.models import rows
from tests.pool.serving import PATIENCE, TRTPOOL, assert_right, hooked, is_gone, run, until
from trtpool import ConfigError, InputError, PoolClient, PoolError, UnknownModelError


def test_adding_swapping_and_removing_models_loses_no_job(serve, devices):
    pool = serve(devices=devices, lanes=1)
    client, descriptors = pool.client, psutil.Process(pool.process.pid).num_fds
    (old,), held = pool.workers(), pool.hold()
    queued = client.submit(x := rows(3))
    before = descriptors()

    entries = {"m": hooked(pool.folder), "new": models.entry(pool.folder, "fixed")}
    pool.configure(models=entries, workers_per_device=2)
    done = run(*TRTPOOL, "reload", "--address", pool.address)
    assert (done.returncode, done.stdout) == (0, "reloaded: serving m, new\n"), done.stderr
    assert pool.workers("state") == ["ready", "ready"]
    assert_array_equal(client.infer(x[:, :3], model="new")["y"], x[:, :3].clip(0))
    assert not is_gone(old)
    held.finish()
    assert_right(queued, x)
    until(lambda: is_gone(old))

    pool.configure(models={"m": models.entry(pool.folder, "single")}, workers_per_device=1)
    pool.process.send_signal(signal.SIGHUP)
    until(lambda: list(client.models()) == ["m"])
    assert_array_equal(client.infer(x := rows(2, 6))["y"], -x)
    with pytest.raises(UnknownModelError):
        client.infer(x, model="new")
    assert (pool.stats()["jobs_ok"], client.status()["restarts"]) == (3, 0)
    until(lambda: descriptors() <= before)


def test_a_failed_reload_leaves_the_pool_as_it_was(serve):
    pool = serve()
    good, pids = dict(pool.config), pool.workers()
    (pool.folder / "broken.onnx").write_bytes(b"not a model")
    for settings, reason in [
        ({"workers_per_device": 0}, "workers_per_device: 0"),
        ({"models": {"m": {"path": "~nobody-at-all/m.onnx"}}}, "models.m.path"),
        ({"limits": {"clients": 5}}, "limits needs a restart"),
        ({"devices": [99]}, "devices"),
        ({"models": {"m": {"path": "broken.onnx"}}}, "broken.onnx"),
    ]:
        pool.config = good | settings
        pool.configure()
        with pytest.raises(PoolError, match=f"(?s)goes on as it was.*{reason}"):
            pool.client.reload()
    for text in ("models: [", "", "models: 2026-13-45"):
        (pool.folder / "pool.yaml").write_text(text)
        with pytest.raises(ConfigError, match=r"pool\.yaml"):
            pool.client.reload()
    assert run(*TRTPOOL, "reload", "--address", pool.address).returncode == 1
    assert_right(pool.client.submit(x := rows(1)), x)
    assert pool.workers() == pids


def test_jobs_move_to_the_new_workers_when_the_old_ones_die(serve):
    pool = serve(lanes=1)
    held = pool.hold()
    queued = pool.client.submit(x := rows(3))
    pool.client.reload()
    os.kill(held.pid, signal.SIGKILL)
    until(lambda: is_gone(held.pid))
    held.finish()
    assert_right(queued, x)

    held = pool.hold()
    pool.configure(models={"m": models.entry(pool.folder, "single")})
    pool.client.reload()
    os.kill(held.pid, signal.SIGKILL)
    assert isinstance(held.future.exception(PATIENCE), InputError)


def test_workers_never_serve_different_versions_of_a_file(serve, tmp_path):
    pool = serve(workers_per_device=2, models={"m": models.entry(tmp_path, "single")})
    old, x = pool.workers(), rows(1, 3)
    models.save(tmp_path, "fixed").replace(tmp_path / "single.onnx")
    os.kill(old[0], signal.SIGKILL)
    until(lambda: all(map(is_gone, old)))
    pool.heal()
    for result in pool.client.map([x] * 50):
        assert_array_equal(result["y"], x.clip(0))


@pytest.mark.parametrize("changed", ["m.weights", "labels.txt", "scaling.py"])
def test_nor_of_what_a_model_loads(serve, tmp_path, changed):
    def write(folder, number):
        graphs.write_mlp(folder / "m.onnx", seed=number, external=True)
        (folder / "labels.txt").write_text("".join(f"{number}-{n}\n" for n in range(256)))
        (folder / "scaling.py").write_text(f"def before(job): return {{'x': job['input'] * {number}}}")

    labels = {"task": "classify", "labels_file": "labels.txt"}
    entry = {"path": "m.onnx", "before": "scaling:before", "postprocess": labels}
    pool = serve(lambda pool: pool, workers_per_device=2, models={"m": entry})
    write(pool.folder, 1)
    write(tmp_path, 20)
    pool.start()
    first, x = pool.workers(), rows(1, 256).repeat(500, 0)
    (tmp_path / changed).replace(pool.folder / changed)
    os.kill(first[0], signal.SIGKILL)
    until(lambda: all(map(is_gone, first)))
    pool.heal()
    result = pool.client.infer(x)
    assert (result["labels"] == result["labels"][0]).all()
    assert result["scores"].std(0).max() < 1e-5


def test_an_idle_client_converts_for_the_model_that_a_reload_brought(serve, tmp_path):
    pool = serve(models={"m": {"path": str(graphs.write(tmp_path / "m.onnx", graphs.DOUBLE))}})
    with PoolClient(pool.address) as idle:
        assert idle.infer(x := rows(1))["y"].dtype == "float32"
        graphs.write(tmp_path / "m.onnx", graphs.DOUBLE.replace("float", "double"))
        pool.client.reload()
        time.sleep(0.05)
        assert idle.infer(x)["y"].dtype == "float64"
