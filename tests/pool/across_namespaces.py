"""A pool and its clients on the two ends of a virtual cable. `test_curve.py` runs this in a namespace."""

import shutil
import subprocess

import pytest

from tests.models import rows
from tests.pool.serving import PATIENCE, TRTPOOL, assert_right, run, segments, until
from trtpool import ConfigError, PoolClient, UnavailableError

ADDRESS = "tcp://192.0.2.1:5555"
FAR_END = """ip link add far type veth peer name near netns "$PPID" &&
ip address add 192.0.2.1/24 dev far && ip link set far up && exec "$@" """


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("pool", "allowed/friend", "stranger"):
        assert run(*TRTPOOL, "keygen", folder / name).returncode == 0
    (folder / "allowed/a-damaged.key").write_text("public-key")
    return folder


@pytest.fixture(scope="module")
def pool(serve_for_module, keys):
    pool = serve_for_module(
        prefix=["unshare", "--net", "sh", "-c", FAR_END, "sh"],
        listen=["ipc://pool.sock", ADDRESS],
        curve={"secret_key": str(keys / "pool.key_secret"), "clients": str(keys / "allowed")},
    )
    ip("address add 192.0.2.2/24 dev near")
    ip("link set near up")
    return pool


def client_with(keys, own="allowed/friend.key_secret", server="pool.key"):
    return PoolClient(ADDRESS, key=keys / own, server_key=keys / server)


def test_only_the_right_keys_are_admitted(pool, keys):
    with client_with(keys) as client:
        assert_right(client.submit(x := rows(5000)), x)
    stranger = client_with(keys, own="stranger.key_secret")
    for client in (stranger, client_with(keys, server="stranger.key"), PoolClient(ADDRESS)):
        with pytest.raises(UnavailableError, match="server_key"):
            client.infer(x)
    with pytest.raises(ConfigError, match="only a public key"):
        client_with(keys, own="allowed/friend.key").status()
    assert pool.stats()["jobs_ok"] == 1

    shutil.copy(keys / "stranger.key", keys / "allowed")
    with stranger:
        assert_right(stranger.submit(x), x)


def test_a_cut_link_gives_errors_and_then_recovers(pool, keys):
    with client_with(keys) as client:
        held = pool.hold(client, rows=5000)
        ip("link set near down")
        held.release()
        assert isinstance(held.future.exception(PATIENCE), UnavailableError)
        with pytest.raises(UnavailableError, match=ADDRESS):
            client.infer(rows(1))
        until(lambda: pool.client.status()["clients"] == 1 and not segments(pool.process.pid))
        ip("link set near up")
        assert_right(client.submit(x := rows(5000)), x)
