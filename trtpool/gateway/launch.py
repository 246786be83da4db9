"""What the supervisor needs to run gateways. The server libraries load only in the gateways themselves."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from trtpool.config import PoolConfig
from trtpool.config.gateway import split_endpoint
from trtpool.errors import ConfigError
from trtpool.gateway.security import Token, tls_context
from trtpool.linux import usable_cores

MAX_DEFAULT_PROCESSES = 8
_LIBRARIES = ("aiohttp", "grpc", "prometheus_client", "pynvml", "uvloop")


@dataclass
class Listeners:
    """Ports held for one pool.

    Every gateway listens on them with SO_REUSEPORT, so that the kernel spreads connections over the
    processes. The supervisor's own sockets never listen: they keep the ports while no gateway runs.
    """

    endpoints: dict[str, str] = field(default_factory=dict)
    _holders: list[socket.socket] = field(default_factory=list)

    def close(self) -> None:
        while self._holders:
            self._holders.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Listeners, (self.endpoints,)


def reserve(config: PoolConfig) -> Listeners:
    """Take the ports, and raise ConfigError now for whatever would stop a gateway from starting."""
    listeners = Listeners()
    wanted = {name: endpoint for name, endpoint in (("http", config.http), ("grpc", config.grpc)) if endpoint}
    if wanted:
        _check(config)
    for name, endpoint in wanted.items():
        try:
            holder = _hold(*split_endpoint(endpoint))
        except OSError as error:
            listeners.close()
            raise ConfigError(f"{name}: cannot listen on {endpoint}: {error.strerror}") from None
        host, port = holder.getsockname()[:2]
        listeners.endpoints[name] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        listeners._holders.append(holder)
    return listeners


def process_count(config: PoolConfig) -> int:
    """Half the cores by default, leaving the rest to the workers. An idle gateway uses no CPU."""
    if not (config.http or config.grpc):
        return 0
    return config.gateway.processes or min(MAX_DEFAULT_PROCESSES, max(1, usable_cores() // 2))


def serve(config: PoolConfig, listeners: Listeners, pool_address: str, ready: Callable[[], None]) -> None:
    """The body of one gateway process. On SIGTERM it finishes the requests in flight and returns."""
    from trtpool.gateway import process

    process.run(config, listeners.endpoints, pool_address, ready)


def _check(config: PoolConfig) -> None:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise ConfigError(
            f"`http:` and `grpc:` need {', '.join(missing)}; run: pip install 'trtpool[gateway]'"
        )
    Token(config.gateway)
    if config.gateway.tls:
        tls_context(config.gateway.tls)


def _hold(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    # SO_REUSEPORT would let a second pool join the first one's port, so try the port without it first.
    with socket.create_server(address, family=family) as probe:
        address = probe.getsockname()
    holder = socket.socket(family)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        # Needed to bind past a previous server's closing connections; left on, it would admit the probe.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError:
        holder.close()
        raise
    return holder
