"""`trtpool status`, `trtpool keygen`, and the log."""

import json
import signal
import stat
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from tests.models import rows
from tests.pool.serving import PATIENCE, TRTPOOL, Served, environment, run, until
from trtpool import address, tcp
from trtpool.cli import main
from trtpool.errors import ConfigError
from trtpool.logs import printable


@pytest.fixture(scope="module")
def pool(serve_for_module):
    pool = serve_for_module(log="json")
    pool.client.infer(rows(3))
    return pool


def status(pool, *options):
    return CliRunner().invoke(main, ["status", "--address", pool.address, *options])


def test_status_of_a_ready_pool(pool):
    table, data = status(pool), status(pool, "--json")
    assert (table.exit_code, data.exit_code) == (0, 0)
    assert table.output.startswith("ready at")
    assert str(pool.workers()[0]) in table.output
    assert "m: onnxruntime" in table.output
    model = json.loads(data.output)["models"]["m"]
    assert (model["jobs_ok"], model["rows"], model["stages"]["total"]["count"]) == (1, 3, 1)


def test_the_log_is_json(pool):
    lines = [json.loads(line) for line in pool.log.splitlines()]
    assert any(line["level"] == "INFO" and "model 'm'" in line["message"] for line in lines)
    assert all(line.keys() == {"time", "level", "process", "message"} for line in lines)


def test_text_cannot_pose_as_a_log_line_or_steer_the_terminal():
    assert printable("café\nERROR \x1b[2J") == r"café\nERROR \x1b[2J"


def test_status_fails_while_the_pool_starts_and_when_there_is_none(serve):
    pool = serve(Served.launch, models={"m": {"path": "affine.onnx", "after": "slow_import:hook"}})
    (pool.folder / "slow_import.py").write_text("import time\ntime.sleep(1000)")
    until(pool.answers)
    table, data = status(pool), status(pool, "--json")
    assert (table.exit_code, data.exit_code) == (1, 1)
    assert table.output.startswith("starting")
    assert json.loads(data.output)["ready"] is False

    pool.process.terminate()
    assert pool.process.wait(PATIENCE) == 0
    gone = status(pool)
    assert gone.exit_code == 1
    assert pool.address in gone.output


def test_infer_waits_for_a_pool_that_is_loading(serve):
    pool = serve(Served.launch, models={"m": {"path": "affine.onnx", "after": "gated:dict"}})
    gate = "import os, time\nfrom builtins import dict\nwhile not os.path.exists('go'): time.sleep(0.01)"
    (pool.folder / "gated.py").write_text(gate)
    np.save(pool.folder / "x.npy", np.ones(4))
    until(pool.answers)
    command = [*TRTPOOL, "infer", "--address", pool.address, pool.folder / "x.npy"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as infer:
        assert "Waiting" in infer.stderr.readline()
        (pool.folder / "go").touch()
        assert json.loads(infer.stdout.read())["outputs"] == {"y": [3] * 4}


def test_watching_outlives_the_pool_and_ends_with_ctrl_c(pool):
    def watch(*options):
        command = [*TRTPOOL, "status", "--watch", *options]
        env = environment(TRTPOOL_ADDRESS=pool.address, FORCE_COLOR="1", TERM="xterm")
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    with watch("--json") as lines, watch() as table:
        try:
            assert json.loads(lines.stdout.readline())["ready"]
            assert "ready" in table.stdout.readline()
            pool.process.terminate()
            assert any("error" in json.loads(line) for line in lines.stdout)
        finally:
            for watcher in (lines, table):
                watcher.send_signal(signal.SIGINT)
        assert (lines.wait(PATIENCE), table.wait(PATIENCE)) == (0, 0)


def test_keygen_keeps_the_secret_private_and_overwrites_nothing(tmp_path):
    name = tmp_path / "new folder" / "café.v2"
    assert run(*TRTPOOL, "keygen", name).returncode == 0
    public, secret = (name.with_name(name.name + suffix) for suffix in (".key", ".key_secret"))
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    keys = tcp.read_keys(secret)
    assert tcp.read_keys(public) == (keys[0], None)

    again = CliRunner().invoke(main, ["keygen", str(name)])
    assert (again.exit_code, tcp.read_keys(secret)) == (1, keys)
    assert "exists" in again.output

    secret.write_bytes(b"\xef\xbb\xbf" + secret.read_bytes().replace(b"\n", b"\r\n"))
    assert tcp.read_keys(secret) == keys
    for text in ("", "public-key", 'public-key = "short"', f'public-key = "{"~" * 40}"'):
        public.write_text(text)
        with pytest.raises(ConfigError, match="trtpool keygen"):
            tcp.read_keys(public)


def test_the_default_socket_is_in_a_folder_that_only_this_user_can_open(monkeypatch):
    monkeypatch.delenv("TRTPOOL_ADDRESS")
    assert stat.S_IMODE(address.parse(address.default()).path.parent.stat().st_mode) == 0o700
