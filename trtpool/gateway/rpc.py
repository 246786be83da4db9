"""The protocol's gRPC methods. Each takes and gives serialized messages."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from trtpool.gateway import describe, refusals, rpc_infer
from trtpool.gateway.messages import CLASSES
from trtpool.gateway.refusals import UnauthorizedError, UnsupportedError
from trtpool.gateway.rpc_infer import parse
from trtpool.gateway.service import Service

Context = Any  # grpc.aio.ServicerContext
Method = Callable[[bytes], Awaitable[bytes]]

STREAM_WINDOW = 64
"""How many requests of one stream run at once. Past that, HTTP/2's flow control holds the sender."""


class Methods:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        probes: dict[str, Method] = {"ServerLive": self._live, "ServerReady": self._ready}
        methods: dict[str, Method] = {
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
        handlers: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(partial(self._call, method, name in probes))
            for name, method in (probes | methods).items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)

    async def _call(self, method: Method, is_probe: bool, data: bytes, context: Context) -> bytes:
        if self._service.token and not is_probe:
            await self._authorize(context)
        try:
            return await method(data)
        except Exception as error:
            await _abort(context, error)
            raise

    async def _authorize(self, context: Context) -> None:
        if not self._service.token.admits(dict(context.invocation_metadata()).get("authorization", "")):
            await _abort(context, UnauthorizedError())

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
        await self._authorize(context)
        running: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(STREAM_WINDOW)

        async def write_answers() -> None:
            while task := await running.get():
                await context.write(await task)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(write_answers())
            async for data in requests:
                await running.put(tasks.create_task(self._stream_answer(data)))
            await running.put(None)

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


async def _unsupported(reason: str, _: bytes) -> bytes:
    raise UnsupportedError(reason)


async def _abort(context: Context, error: Exception) -> None:
    _, code, message = refusals.refusal(error)
    await context.abort(grpc.StatusCode[code], message)


def _model_name(data: bytes) -> tuple[str, str]:
    request = parse("ModelName", data)
    return request.name, request.version


def _pack(kind: str, /, **fields: Any) -> bytes:
    return bytes(ParseDict(fields, CLASSES[kind]()).SerializeToString())
