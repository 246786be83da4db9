import socket
import subprocess
from functools import partial

import gevent.ssl
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.gateway.serving import all_models, inputs, serving
from trtpool.config import PoolConfig, parse
from trtpool.errors import ConfigError
from trtpool.gateway import launch

TOKEN = "0123456789abcdef0123"
ONE = np.ones((1, 1), np.float32)


@pytest.fixture(scope="module")
def connect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sécurité")
    (folder / "token").write_text(f"{TOKEN}\r\n", "utf-8-sig")
    ca = folder / "server.pem"
    sign = "openssl req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.pem -subj /CN=pool"
    subprocess.run([*sign.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    gateway = {
        "processes": 1,
        "token_file": "token",
        "tls": {"certificate": "server.pem", "key": "server.key"},
    }

    def client(wire, tls: bool = True):
        trust = {"ssl_context_factory": lambda **_: gevent.ssl.create_default_context(cafile=ca)}
        if wire is tritonclient.grpc:
            trust = {"root_certificates": str(ca)}
        return served.triton_client(wire, **{"ssl": True, **trust} if tls else {})

    with serving(folder, {"FP32": all_models(folder)["FP32"]}, gateway=gateway) as served:
        yield client


def test_only_the_token_opens_anything_but_the_probes(connect, wire):
    with connect(wire) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        infer = partial(client.infer, "FP32", inputs(wire, x=ONE))
        assert infer(headers={"authorization": f"Bearer {TOKEN}"}).as_numpy("y") == 1
        for call in (infer, client.get_server_metadata, client.get_inference_statistics):
            for headers in ({}, {"authorization": f"Bearer {TOKEN[:-1]}"}, {"authorization": TOKEN}):
                with pytest.raises(InferenceServerException, match="Bearer TOKEN") as failure:
                    call(headers=headers)
                assert failure.value.status() in ("401", "StatusCode.UNAUTHENTICATED")


def test_a_stream_needs_the_token(connect):
    with connect(tritonclient.grpc) as client, pytest.raises(tritonclient.grpc.grpc.RpcError) as failure:
        next(client._client_stub.ModelStreamInfer(iter([])))
    assert failure.value.code().name == "UNAUTHENTICATED"


def test_plain_text_is_not_served_beside_tls(connect, wire):
    with connect(wire, tls=False) as client, pytest.raises(Exception, match=r"(?i)closed|connect"):
        client.is_server_live()


@pytest.fixture
def config(tmp_path):
    (tmp_path / "m.onnx").touch()
    return lambda **settings: parse(PoolConfig, {"models": {"m": {"path": "m.onnx"}}, **settings}, tmp_path)


@pytest.mark.parametrize("endpoint", ["0.0.0.0:8000", "[::]:8000", "example.test:8000"])
def test_other_machines_need_a_token(config, endpoint):
    with pytest.raises(ConfigError, match="token_file"):
        config(grpc=endpoint)
    assert config(grpc=endpoint, gateway={"token_file": "m.onnx"}).grpc == endpoint


@pytest.mark.parametrize("endpoint", [8000, ":8000", "localhost", "http://localhost:80", "localhost:70000"])
def test_an_endpoint_is_host_and_port(config, endpoint):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        config(http=endpoint)


@pytest.mark.parametrize(
    ("gateway", "words"),
    [({"token_file": "m.onnx"}, "at least 16"), ({"tls": {"certificate": "m.onnx", "key": "m.onnx"}}, "PEM")],
)
def test_bad_secrets_stop_the_start(config, gateway, words):
    with pytest.raises(ConfigError, match=words):
        launch.reserve(config(http="127.0.0.1:0", gateway=gateway))


def test_a_port_is_never_shared(config, served):
    first = launch.reserve(config(grpc="127.0.0.1:0"))
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        taken = [first.endpoints["grpc"], *served.endpoints.values(), f"127.0.0.1:{other.getsockname()[1]}"]
        for endpoint in taken:
            with pytest.raises(ConfigError, match="in use"):
                launch.reserve(config(http=endpoint))
    first.close()
    launch.reserve(config(http=first.endpoints["grpc"])).close()
