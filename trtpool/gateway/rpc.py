"""The protocol's gRPC methods. Each takes and gives serialized messages."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.json_format import ParseDict

from trtpool.errors import UnavailableError
from trtpool.gateway import describe, refusals, rpc_infer
from trtpool.gateway.messages import CLASSES
from trtpool.gateway.refusals import UnauthorizedError, UnsupportedError
from trtpool.gateway.rpc_infer import parse
from trtpool.gateway.service import Service

type Context = grpc.aio.ServicerContext[bytes, bytes]
type Handler = grpc.RpcMethodHandler[Any, Any]
type Method = Callable[[bytes], Awaitable[bytes]]

_PREFIX = "/inference.GRPCInferenceService/"
_PROBES = (_PREFIX + "ServerLive", _PREFIX + "ServerReady")

STREAM_WINDOW = 64
"""How many requests of one stream run at once. Past that, HTTP/2's flow control holds the sender."""


class Methods(grpc.GenericRpcHandler):
    def __init__(self, service: Service) -> None:
        self._service = service
        methods: dict[str, Method] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
            "ModelInfer": self._infer,
        }
        for action in ("Load", "Unload"):
            methods[f"RepositoryModel{action}"] = partial(_unsupported, refusals.NO_MODEL_CONTROL)
        for memory in ("System", "Cuda"):
            for action in ("Status", "Register", "Unregister"):
                methods[f"{memory}SharedMemory{action}"] = partial(_unsupported, refusals.NO_SHARED_MEMORY)
        self._handlers = {_PREFIX + name: _unary(method) for name, method in methods.items()}
        self._handlers[_PREFIX + "ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)

    def service(self, call: grpc.HandlerCallDetails) -> Handler | None:
        """gRPC asks this before it reads the request, so a stranger's message is never taken in."""
        if (token := self._service.token) and call.method not in _PROBES:
            offered = next((value for key, value in call.invocation_metadata if key == "authorization"), "")
            if not token.admits(str(offered)):
                return grpc.stream_stream_rpc_method_handler(_turn_away)
        return self._handlers.get(call.method)

    async def _live(self, _: bytes) -> bytes:
        return _pack("Live", live=True)

    async def _ready(self, _: bytes) -> bytes:
        return _pack("Ready", ready=await self._service.ready())

    async def _server_metadata(self, _: bytes) -> bytes:
        return _pack("ServerMetadata", **describe.SERVER)

    async def _model_ready(self, data: bytes) -> bytes:
        return _pack("Ready", ready=await self._service.model_ready(*_model_name(data)))

    async def _model_metadata(self, data: bytes) -> bytes:
        return _pack("ModelMetadata", **describe.metadata(await self._service.model(*_model_name(data))))

    async def _model_config(self, data: bytes) -> bytes:
        return _pack("ConfigResponse", config=describe.config(await self._service.model(*_model_name(data))))

    async def _statistics(self, data: bytes) -> bytes:
        return _pack("StatisticsResponse", **await self._service.statistics(*_model_name(data)))

    async def _index(self, data: bytes) -> bytes:
        return _pack("IndexResponse", models=await self._service.index(parse("IndexRequest", data).ready))

    async def _infer(self, data: bytes) -> bytes:
        return await rpc_infer.infer(self._service, *rpc_infer.split(data), len(data))

    async def _stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        """Requests run side by side, so that they can share batches, and are answered in order."""
        running: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        room = asyncio.Semaphore(STREAM_WINDOW - 1)

        async def read_requests() -> None:
            async for data in requests:
                running.put_nowait(tasks.create_task(self._stream_answer(data)))
                await room.acquire()

        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(read_requests())
            reading.add_done_callback(lambda _: running.put_nowait(None))
            # Callers keep streams open for hours, and an idle one must not hold up a shutdown.
            stopping = tasks.create_task(self._service.stopping.wait())
            stopping.add_done_callback(lambda _: reading.cancel())
            while answer := await running.get():
                await context.write(await answer)
                room.release()
            stopping.cancel()
        if reading.cancelled():
            await _abort(context, UnavailableError("the pool is shutting down"))

    async def _stream_answer(self, data: bytes) -> bytes:
        """A failure is an answer too, and the stream goes on."""
        request_id, problem = "", ""
        try:
            message, raw = rpc_infer.split(data)
            request_id = message.id
            response = await rpc_infer.infer(self._service, message, raw, len(data))
        except Exception as error:
            response, problem = _pack("Response", id=request_id), refusals.refusal(error).message
        answer = CLASSES["StreamResponse"](error_message=problem, infer_response=response)
        return bytes(answer.SerializeToString())


def _unary(method: Method) -> Handler:
    async def call(data: bytes, context: Context) -> bytes:
        try:
            return await method(data)
        except Exception as error:
            await _abort(context, error)

    return grpc.unary_unary_rpc_method_handler(call)


async def _turn_away(_: AsyncIterator[bytes], context: Context) -> None:
    await _abort(context, UnauthorizedError())


async def _unsupported(reason: str, _: bytes) -> bytes:
    raise UnsupportedError(reason)


async def _abort(context: Context, error: Exception) -> NoReturn:
    _, code, message = refusals.refusal(error)
    await context.abort(grpc.StatusCode[code], message)


def _model_name(data: bytes) -> tuple[str, str]:
    request = parse("ModelName", data)
    return request.name, request.version


def _pack(kind: str, /, **fields: Any) -> bytes:
    return bytes(ParseDict(fields, CLASSES[kind]()).SerializeToString())
