"""One gateway process: an HTTP server, a gRPC server and a pool client on one event loop."""

import asyncio
import ctypes
import signal
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import grpc
import uvloop
from aiohttp import web

from trtpool import AsyncPoolClient
from trtpool.config import PoolConfig
from trtpool.config.gateway import split_endpoint
from trtpool.gateway import rest
from trtpool.gateway.rpc import Methods
from trtpool.gateway.security import tls_context
from trtpool.gateway.service import Service

Stop = Callable[[], Awaitable[None]]

_JOIN_BELOW = 1 << 18
"""Smaller replies go out in one write; larger ones are not worth copying for that."""


def run(
    config: PoolConfig, endpoints: Mapping[str, str], pool_address: str, ready: Callable[[], None]
) -> None:
    _reuse_freed_memory()
    uvloop.run(_serve(config, endpoints, pool_address, ready))


def _reuse_freed_memory() -> None:
    """By default glibc returns a large request's memory to the kernel, and faults it in again for the next.

    That took three quarters of the time for a 19 MB gRPC request.
    """
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 32 << 20)  # the most that it allows
    libc.mallopt(trim_threshold, 128 << 20)


async def _serve(
    config: PoolConfig, endpoints: Mapping[str, str], pool_address: str, ready: Callable[[], None]
) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with AsyncPoolClient(pool_address) as client:
        service = Service(client, config.gateway)
        starters = {"http": _start_http, "grpc": _start_grpc}
        stops = [await starters[name](service, at, config.timeouts.drain) for name, at in endpoints.items()]
        ready()
        await stopping.wait()
        await asyncio.gather(*(stop() for stop in stops))


async def _start_http(service: Service, endpoint: str, drain_s: float) -> Stop:
    server = web.Server(
        partial(_handle, service),
        access_log=None,
        auto_decompress=False,  # `Body` does it, for Ray Serve too
        handler_cancellation=True,  # a caller that hangs up cancels its job
        read_bufsize=1 << 20,
    )
    runner = web.ServerRunner(server, shutdown_timeout=drain_s)
    await runner.setup()
    tls = tls_context(service.config.tls) if service.config.tls else None
    await web.TCPSite(
        runner, *split_endpoint(endpoint), ssl_context=tls, reuse_port=True, backlog=4096
    ).start()
    return runner.cleanup


async def _handle(service: Service, request: web.BaseRequest) -> web.StreamResponse:
    if request.headers.get("Expect", "").lower() == "100-continue":  # curl asks before it sends a large file
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    receive = request.content.readany
    status, headers, parts = await rest.respond(
        service, request.method, request.path, request.headers, receive
    )
    size = sum(map(len, parts))
    if size < _JOIN_BELOW or request.method == "HEAD":
        return web.Response(status=status, headers=headers, body=b"".join(parts))
    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = size
    await response.prepare(request)
    for part in parts:
        await response.write(part)
    return response


async def _start_grpc(service: Service, endpoint: str, drain_s: float) -> Stop:
    options = {
        "grpc.so_reuseport": 1,
        "grpc.max_receive_message_length": int(service.config.max_body),
    }
    server = grpc.aio.server(handlers=[Methods(service).handler()], options=list(options.items()))
    if tls := service.config.tls:
        credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
        server.add_secure_port(endpoint, credentials)
    else:
        server.add_insecure_port(endpoint)
    await server.start()
    return partial(server.stop, drain_s)
