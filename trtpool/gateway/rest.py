"""The protocol's HTTP routes, free of any web framework, so that aiohttp and Ray Serve share them."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from trtpool.gateway import describe, metrics, refusals, rest_infer
from trtpool.gateway.body import Body, Receive
from trtpool.gateway.refusals import UnauthorizedError, UnsupportedError
from trtpool.gateway.service import Service

PROBES = ("/v2/health/live", "/v2/health/ready")
"""Orchestrators ask for these without credentials."""

_JSON = {"Content-Type": "application/json"}
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/config|/stats|/infer)?")
_UNSUPPORTED = {
    "/v2/systemsharedmemory/": refusals.NO_SHARED_MEMORY,
    "/v2/cudasharedmemory/": refusals.NO_SHARED_MEMORY,
    "/v2/repository/models/": refusals.NO_MODEL_CONTROL,
}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str] = {}
    parts: Sequence[bytes | memoryview] = ()
    """The body, in pieces that need not be joined."""


async def respond(
    service: Service, method: str, path: str, headers: Mapping[str, str], receive: Receive
) -> Reply:
    """The reply to any request. `headers` must ignore letter case."""
    try:
        if not (path in PROBES or service.token.admits(headers.get("Authorization", ""))):
            raise UnauthorizedError
        found = _MODEL.fullmatch(path)
        name, version, action = found.groups("") if found else ("", "", "")
        if action == "/infer":
            if method != "POST":
                return _error(405, f"{path} takes POST", Allow="POST")
            return await _infer(service, name, version, headers, receive)
        if path == "/v2/repository/index":
            return _json(await service.index())
        for prefix, reason in _UNSUPPORTED.items():
            if path.startswith(prefix):
                raise UnsupportedError(reason)
        if found and path != "/v2/models/stats":
            reply = await _about_model(service, name, version, action)
        else:
            reply = await _about_server(service, path)
        if method not in ("GET", "HEAD") and reply.status != 404:
            return _error(405, f"{path} takes GET", Allow="GET, HEAD")
        return reply
    except Exception as error:
        return refuse(error)


def refuse(error: Exception) -> Reply:
    status, _, message = refusals.refusal(error)
    return _error(status, message, **{"WWW-Authenticate": "Bearer"} if status == 401 else {})


async def _infer(
    service: Service, name: str, version: str, headers: Mapping[str, str], receive: Receive
) -> Reply:
    model = await service.model(name, version)
    body = Body(receive, headers, service.config.max_body)
    try:
        async with asyncio.timeout(service.config.timeout) as upload:
            header, request, tensors = await rest_infer.decode(service, model, headers, body)
    except TimeoutError:
        if not upload.expired():
            raise
        return _error(408, f"the body took longer than gateway.timeout, {service.config.timeout:g} s")
    text, binary = rest_infer.encode(header, model, await service.infer(request, tensors, body.received))
    if not binary:
        return Reply(200, _JSON, [text])
    mixed = {"Content-Type": "application/octet-stream", rest_infer.JSON_LENGTH: str(len(text))}
    return Reply(200, mixed, [text, *binary])


async def _about_model(service: Service, name: str, version: str, action: str) -> Reply:
    if action == "/ready":
        return _verdict(await service.model_ready(name, version))
    if action == "/stats":
        return _json(await service.statistics(name, version))
    model = await service.model(name, version)
    return _json(describe.config(model) if action == "/config" else describe.metadata(model))


async def _about_server(service: Service, path: str) -> Reply:
    match path:
        case "/v2/health/live":
            return _verdict(True)
        case "/v2/health/ready":
            return _verdict(await service.ready())
        case "/v2" | "/v2/":
            return _json(describe.SERVER)
        case "/v2/models/stats":
            return _json(await service.statistics())
        case "/metrics":
            # NVML's calls can take milliseconds.
            page = await asyncio.to_thread(metrics.render, await service.client.status())
            return Reply(200, {"Content-Type": metrics.CONTENT_TYPE}, [page])
    return _error(404, "no such path; inference is at /v2/models/NAME/infer")


def _verdict(healthy: bool) -> Reply:
    return Reply(200 if healthy else 400)  # the protocol says false with a 4xx status


def _json(value: object) -> Reply:
    return Reply(200, _JSON, [to_json(value)])


def _error(status: int, message: str, **headers: str) -> Reply:
    return Reply(status, _JSON | headers, [to_json({"error": message})])
