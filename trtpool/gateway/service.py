"""The protocol's operations on a pool, with no wire format in sight."""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np

from trtpool import AsyncPoolClient
from trtpool.config.gateway import GatewayConfig
from trtpool.errors import OverloadedError, UnavailableError, UnknownModelError
from trtpool.gateway import codec, describe
from trtpool.gateway.describe import VERSION, Json
from trtpool.gateway.inference import Inference, Output
from trtpool.gateway.security import Token
from trtpool.spec import ModelSpec, find_model
from trtpool.tensors import Array, Tensors

_MAX_ARRIVING = 256 << 20
"""Workers page-lock shared memory, so callers that announce data and then stall must not claim much."""
_REQUEST_OVERHEAD = 32 << 10
"""About what a connection, a task and their buffers take, however small the request."""


class Service:
    def __init__(self, client: AsyncPoolClient, config: GatewayConfig) -> None:
        self.client = client
        self.config = config
        self.token = Token(config)
        self.stopping = asyncio.Event()
        self._pending = self._arriving = 0

    async def model(self, name: str, version: str = "") -> ModelSpec:
        models = await self.client.models()
        if not models:
            raise UnavailableError("the pool is still loading its models")
        model = find_model(models, name)
        if version and version != VERSION:
            raise UnknownModelError(f"model {name!r} has only version {VERSION}, not {version!r}")
        return model

    async def ready(self) -> bool:
        readiness = await self._readiness()
        return bool(readiness) and all(readiness.values())

    async def model_ready(self, name: str, version: str = "") -> bool:
        return version in ("", VERSION) and (await self._readiness()).get(name, False)

    async def index(self, only_ready: bool = False) -> list[Json]:
        return [
            {"name": name, "version": VERSION, "state": "READY" if ready else "UNAVAILABLE"}
            for name, ready in (await self._readiness()).items()
            if ready or not only_ready
        ]

    async def statistics(self, name: str = "", version: str = "") -> Json:
        if name:
            await self.model(name, version)
        models = (await self.client.status())["models"]
        return {"model_stats": [describe.statistics(key, models[key]) for key in models if name in ("", key)]}

    async def receive(self, tensor: codec.Input, read_into: Callable[[memoryview], Awaitable[None]]) -> Array:
        """Receive a tensor into memory that the workers read in place."""
        size = tensor.count * tensor.dtype.itemsize
        self._arriving += size
        try:
            allocate = self.client.buffer if self._arriving <= _MAX_ARRIVING else np.empty
            array = allocate(tensor.shape, tensor.dtype)
            await read_into(array.reshape(-1).view(np.uint8).data)
        finally:
            self._arriving -= size
        return array

    async def infer(self, request: Inference, tensors: Tensors, size: int) -> list[Output]:
        """`size` is the request's, in bytes. Callers need not wait for answers, so the total has a limit."""
        size += _REQUEST_OVERHEAD
        if self._pending and self._pending + size > self.config.max_pending:
            raise OverloadedError("more requests are waiting than gateway.max_pending allows; try again")
        self._pending += size
        try:
            results = await self.client.infer(
                request.job(tensors),
                model=request.model.name,
                timeout=request.timeout or self.config.timeout,
                priority=request.priority,
            )
        finally:
            self._pending -= size
        return request.answer(results)

    async def _readiness(self) -> dict[str, bool]:
        """Asks the pool each time, so a model is never called ready after its last worker has died."""
        try:
            status = await self.client.status()
        except UnavailableError:
            return {}
        open_for_jobs = status["state"] != "draining"
        return {name: open_for_jobs and model["ready"] for name, model in status["models"].items()}
