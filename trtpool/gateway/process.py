"""One gateway process: an HTTP server, a gRPC server and a pool client on one event loop."""

import asyncio
import signal
from collections.abc import Callable, Mapping

import grpc
import uvloop

from trtpool import AsyncPoolClient, linux
from trtpool.config import PoolConfig
from trtpool.gateway.http_server import HttpServer
from trtpool.gateway.rpc import Methods
from trtpool.gateway.service import Service
from trtpool.gateway.wakeful import WakefulClient


def run(
    config: PoolConfig, endpoints: Mapping[str, str], pool_address: str, ready: Callable[[], None]
) -> None:
    linux.reuse_freed_memory()
    uvloop.run(_serve(config, endpoints, pool_address, ready))


async def _serve(
    config: PoolConfig, endpoints: Mapping[str, str], pool_address: str, ready: Callable[[], None]
) -> None:
    connect = WakefulClient if linux.has_cores_to_spare() else AsyncPoolClient
    async with connect(pool_address) as client:
        service = Service(client, config.gateway)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, service.stopping.set)
        servers: list[HttpServer | grpc.aio.Server] = [
            HttpServer(service, endpoint) if name == "http" else _grpc_server(service, endpoint)
            for name, endpoint in endpoints.items()
        ]
        for server in servers:
            await server.start()
        ready()
        await service.stopping.wait()
        await asyncio.gather(*(server.stop(config.timeouts.drain) for server in servers))


def _grpc_server(service: Service, endpoint: str) -> grpc.aio.Server:
    # gRPC sizes its HTTP/2 windows by itself; larger fixed windows and frames were no faster.
    options = [("grpc.so_reuseport", 1), ("grpc.max_receive_message_length", int(service.config.max_body))]
    server = grpc.aio.server(handlers=[Methods(service)], options=options)
    if tls := service.config.tls:
        credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
        server.add_secure_port(endpoint, credentials)
    else:
        server.add_insecure_port(endpoint)
    return server
