"""`rest` on aiohttp."""

import asyncio
import logging
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from trtpool.config.gateway import split_endpoint
from trtpool.errors import InputError
from trtpool.gateway import rest
from trtpool.gateway.security import tls_context
from trtpool.gateway.service import Service

_JOIN_BELOW = 1 << 18
"""Smaller replies go out in one write; larger ones are not worth copying for that."""


class HttpServer:
    def __init__(self, service: Service, endpoint: str) -> None:
        self._service, self._endpoint = service, endpoint
        self._open_requests = 0
        server_logger.addFilter(_is_our_fault)
        server = web.Server(
            self._handle,
            access_log=None,
            auto_decompress=False,  # `Body` does it, for Ray Serve too
            handler_cancellation=True,  # a caller that hangs up cancels its job
            read_bufsize=1 << 20,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        tls = tls_context(self._service.config.tls) if self._service.config.tls else None
        host, port = split_endpoint(self._endpoint)
        await web.TCPSite(self._runner, host, port, ssl_context=tls, reuse_port=True, backlog=4096).start()

    async def stop(self, grace: float) -> None:
        """aiohttp's own shutdown stops reading, which would strand uploads, so they are awaited first."""
        for site in self._runner.sites:
            await site.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._open_requests:
                    await asyncio.sleep(0.01)
        await self._runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        async def receive() -> bytes:
            try:
                return await request.content.readany()
            except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
                raise InputError(f"the body cannot be read: {error}") from None

        self._open_requests += 1
        try:
            if request.headers.get("Expect", "").lower() == "100-continue":  # curl, before a large file
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            reply = await rest.respond(self._service, request.method, request.path, request.headers, receive)
            return await self._send(request, reply)
        finally:
            self._open_requests -= 1

    async def _send(self, request: web.BaseRequest, reply: rest.Reply) -> web.StreamResponse:
        status, headers, parts = reply
        size = sum(map(len, parts))
        if self._service.stopping.is_set():
            headers = {**headers, "Connection": "close"}
        if size < _JOIN_BELOW or request.method == "HEAD":
            return web.Response(status=status, headers=headers, body=b"".join(parts))
        response = web.StreamResponse(status=status, headers=headers)
        response.content_length = size
        with suppress(ConnectionError):
            await response.prepare(request)
            for part in parts:
                await response.write(part)
        return response


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, which would let any caller fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
