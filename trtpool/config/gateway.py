"""The `gateway:` section, which tunes the servers that `http:` and `grpc:` turn on."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, PositiveFloat

from trtpool.address import is_loopback
from trtpool.config.base import ExistingPath, Section


class TlsConfig(Section):
    certificate: ExistingPath
    key: ExistingPath


class GatewayConfig(Section):
    processes: Annotated[int, Field(ge=1, le=256)] | None = None
    token_file: ExistingPath | None = None
    tls: TlsConfig | None = None
    max_body: Annotated[ByteSize, Field(ge=1024, lt=1 << 31)] = ByteSize(128 << 20)
    """gRPC counts a message's size in a signed 32-bit number."""
    max_pending: ByteSize = ByteSize(2 << 30)
    """The size of the requests that one process may hold while it waits for their answers."""
    timeout: PositiveFloat = 60
    """Seconds for a body to arrive, and for a job whose request names no time-out."""


def split_endpoint(endpoint: str) -> tuple[str, int]:
    try:
        url = urlsplit(f"//{endpoint}")
        if url.hostname and url.port is not None and url.netloc == endpoint and "@" not in endpoint:
            return url.hostname, url.port
    except ValueError:
        pass
    raise ValueError(f"{endpoint!r} is not HOST:PORT; use for example 127.0.0.1:8000 or '[::1]:8000'")


def check_endpoint(endpoint: str, gateway: GatewayConfig) -> None:
    """Raise ValueError unless `endpoint` is a HOST:PORT that these settings may listen on."""
    host, _ = split_endpoint(endpoint)
    if not (gateway.token_file or is_loopback(host)):
        raise ValueError(
            f"{endpoint} is reachable from other machines, which needs a token: save one with "
            "`openssl rand -hex 32 > token` and set gateway: {token_file: token}, or listen on 127.0.0.1"
        )
