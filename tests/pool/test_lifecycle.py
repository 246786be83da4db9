"""Starting, stopping, and being killed."""

import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tests import models
from tests.models import rows
from tests.pool.hooks import Act, job
from tests.pool.serving import (
    PATIENCE,
    TRTPOOL,
    Served,
    assert_right,
    environment,
    holder,
    hooked,
    is_gone,
    run,
    until,
)
from trtpool import ConfigError, Pool, PoolClient, UnavailableError
from trtpool.backends.driver import Gpu, visible_gpus
from trtpool.client.links import UnixLink
from trtpool.supervisor.devices import choose_devices


def assert_clean_exit(pool, code):
    assert pool.process.wait(PATIENCE) == code
    assert not any(sign in pool.log for sign in ("Traceback", "context stack", "SIGABRT", "SIGSEGV"))
    assert not (pool.folder / "pool.sock").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_accepted_jobs_and_exits_cleanly(serve, devices, number):
    pool = serve(devices=devices, lanes=1)
    children, held = pool.children(), pool.hold()
    queued = pool.client.submit(x := rows(2))
    until(lambda: pool.stats()["queued_jobs"])
    os.killpg(pool.process.pid, number)  # As a terminal does.
    until(lambda: pool.client.status()["state"] == "draining")
    with pytest.raises(UnavailableError, match="shutting down"):
        pool.client.infer(x)
    held.finish()
    assert_right(queued, x)
    assert_clean_exit(pool, 0)
    assert "exited with code 0" in pool.log
    until(lambda: all(map(is_gone, children)))


def test_sigterm_to_every_process_as_systemd_sends_it(serve):
    pool = serve(lanes=1)
    held = pool.hold()
    queued = pool.client.submit(x := rows(2))
    until(lambda: pool.stats()["queued_jobs"])
    for pid in (*pool.children(), pool.process.pid):
        os.kill(pid, signal.SIGTERM)
    held.finish()
    assert_right(queued, x)
    assert_clean_exit(pool, 0)


def test_ctrl_c_while_the_workers_start(serve, devices):
    pool = serve(Served.launch, devices=devices)
    until(lambda: pool.answers() and all(pool.workers()))
    os.killpg(pool.process.pid, signal.SIGINT)
    assert_clean_exit(pool, 0)


def test_a_stuck_job_cannot_hold_up_the_exit(serve):
    pool = serve(lanes=1, timeouts={"drain": 0.2})
    futures = [pool.hold().future, pool.client.submit(rows(1))]
    until(lambda: pool.stats()["queued_jobs"])
    pool.process.terminate()
    for future in futures:
        assert isinstance(future.exception(PATIENCE), UnavailableError)
    assert "timeouts.drain" in str(futures[1].exception())
    assert pool.process.wait(PATIENCE) == 0
    assert "WARNING MainProcess: worker 0 on the CPU did not stop cleanly: did not exit in time" in pool.log


def test_a_model_that_fails_to_load_gives_one_error_and_no_restarts(serve, devices, tmp_path):
    broken = tmp_path / ("broken.onnx" if devices == "cpu" else "broken.plan")
    broken.write_bytes(b"\x08\x01 half a model")
    entries = {"a_good_one": hooked(tmp_path), "broken": {"path": str(broken)}}
    pool = serve(Served.launch, devices=devices, models=entries)
    assert_clean_exit(pool, 1)
    assert "model 'broken'" in pool.log.partition("\nError: ")[2]
    assert pool.log.count("is gone") == 1


def test_a_frozen_supervisor_fails_pending_jobs_and_serves_again_once_it_wakes(serve, monkeypatch):
    pool = serve()
    held, workers = pool.hold(), pool.workers()
    pool.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(UnixLink, "silence_seconds", 0.5)
        with pytest.raises(UnavailableError, match="silent"):
            held.future.result(PATIENCE)
    held.release()
    pool.process.send_signal(signal.SIGCONT)
    assert_right(pool.client.submit(x := rows(5000)), x)
    assert pool.workers() == workers


def test_a_killed_supervisor_leaves_nothing_and_its_client_works_with_the_next(serve, devices):
    pool = serve(devices=devices, workers_per_device=2, listen=["ipc://pool.sock", "tcp://127.0.0.1:0"])
    children, tcp = pool.children(), pool.tcp
    with PoolClient(tcp) as remote:
        futures = [pool.hold(remote).future, pool.client.submit(job(Act.HANG))]
        holder(pool.folder, 0)
        pool.process.kill()
        until(lambda: all(map(is_gone, children)), 3 if devices == "cpu" else 10)
        for future in futures:
            assert isinstance(future.exception(10), UnavailableError)

        pool.configure(listen=[pool.address, tcp], workers_per_device=1)
        pool.start()
        for client in (pool.client, remote):
            assert_right(client.submit(x := rows(5000)), x)


def test_a_second_pool_on_the_same_address_is_refused(serve):
    pool = serve(listen=["ipc://pool.sock", "tcp://127.0.0.1:0"])
    (pool.folder / "notes.txt").write_text("mine")
    for address, reason in [
        (pool.address, "another pool is already serving"),
        (pool.tcp, "already in use"),
        (f"ipc://{pool.folder}/notes.txt", "already in use"),
        ("ipc://" + "x" * 100, "too long"),
    ]:
        second = serve(Served.launch, listen=address)
        assert second.process.wait(PATIENCE) == 1
        assert reason in second.log
    assert (pool.folder / "notes.txt").read_text() == "mine"
    with PoolClient(pool.address) as client:
        assert_right(client.submit(x := rows(1)), x)


def test_an_address_where_no_pool_answers_is_named(tmp_path):
    with socket.socket() as closed, socket.socket(socket.AF_UNIX) as mute:
        closed.bind(("127.0.0.1", 0))
        mute.bind(str(tmp_path / "mute"))
        mute.listen()
        port = closed.getsockname()[1]
        for address in (f"ipc://{tmp_path}/none", f"tcp://127.0.0.1:{port}", f"ipc://{tmp_path}/mute"):
            with PoolClient(address) as client, pytest.raises(UnavailableError, match=address):
                client.infer(rows(1))


def script(folder, devices, body):
    config = {"devices": devices, "models": {"m": models.entry(folder, "affine")}}
    head = f"import os, numpy\nfrom trtpool import Pool\nconfig = {config!r}\n"
    (folder / "script.py").write_text(head + textwrap.dedent(body))
    return sys.executable, str(folder / "script.py")


def test_a_script_that_has_used_cuda_and_has_no_main_guard(devices, tmp_path):
    body = """
        print("began")
        if config["devices"] != "cpu":
            import pycuda.autoinit
        with Pool(config) as pool, pool.client() as client:
            print(client.infer(numpy.ones((1, 4)))["y"].sum())
    """
    done = run(*script(tmp_path, devices, body))
    assert (done.returncode, done.stdout) == (0, "began\n12.0\n"), done.stderr


def test_a_pool_lives_as_long_as_its_clients_and_ends_with_its_script(tmp_path):
    body = """
        import gc, time
        client = Pool(config).client()
        gc.collect()
        time.sleep(0.3)
        client.infer(numpy.ones((1, 4)))
        status = client.status()
        print(status["pid"], status["workers"][0]["pid"], flush=True)
        if not os.fork():
            os.close(1)
            while os.path.exists(f"/proc/{status['workers'][0]['pid']}/exe"):
                time.sleep(0.05)
            os._exit(0)
        os.kill(os.getpid(), 9)
    """
    command = script(tmp_path, "cpu", body)
    pids = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, timeout=PATIENCE).stdout.split()
    assert len(pids) == 2
    until(lambda: all(is_gone(int(pid)) for pid in pids))


def test_padding_that_changes_the_result_is_refused(devices, tmp_path):
    config = {"devices": devices, "models": {"m": models.entry(tmp_path, "unmasked", pad=True)}}
    with pytest.raises(ConfigError, match=r"pad: .* changes the output 'y'"), Pool(config):
        pass


def test_a_section_switched_off_in_a_dict_stays_off(tmp_path):
    entry = models.entry(tmp_path, "unmasked", pad=False, image=False)
    with Pool({"devices": "cpu", "models": {"m": entry}}) as pool, pool.client() as client:
        assert client.infer([[1.0, 3.0]])["y"] == 2


@pytest.mark.parametrize("mask", ["2,3", "GPU-aa,GPU-bb"])
def test_device_numbers_count_the_visible_gpus(monkeypatch, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    visible = [Gpu(number, "H100", f"GPU-{number}", (9, 0), 1 << 30) for number in (0, 1)]
    with pytest.raises(ConfigError, match=rf"0 \(H100\), 1 \(H100\).*{mask}"):
        choose_devices([2], visible)
    assert choose_devices([1], visible) == visible[1:]
    assert choose_devices("auto", visible) == visible
    assert choose_devices("cpu", visible) == choose_devices("auto", []) == [None]


def test_a_gpu_that_is_not_there_is_an_error_and_never_a_cpu_run(devices, tmp_path):
    Served(tmp_path, devices=[99])
    done = run(*TRTPOOL, "serve", "--config", tmp_path / "pool.yaml")
    assert done.returncode == 1
    assert ("the visible GPUs are 0" if visible_gpus() else "no GPU is visible") in done.stderr
