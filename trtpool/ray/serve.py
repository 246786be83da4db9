"""A Ray Serve application with one pool per replica, behind the gateway's own HTTP routes."""

import asyncio
import random
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import ray
from pydantic import Field, PositiveFloat, PositiveInt
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica
from starlette.requests import Request
from starlette.responses import Response

from trtpool.address import is_loopback
from trtpool.backends.driver import visible_gpus
from trtpool.config import PoolConfig, load_config, parse
from trtpool.config.base import ExistingPath, Section
from trtpool.errors import UnavailableError
from trtpool.gateway import rest
from trtpool.gateway.refusals import UnauthorizedError
from trtpool.gateway.service import Service
from trtpool.logs import log
from trtpool.ray.actor import start_pool


class Arguments(Section):
    config: ExistingPath
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    """Turns on autoscaling, from `replicas` up to this."""
    cpus: float = Field(1, ge=0)
    gpus: PositiveFloat | None = None


def app(args: dict[str, Any]) -> serve.Application:
    """The application's builder: `serve run trtpool.ray:app config=pool.yaml replicas=2`."""
    arguments = parse(Arguments, args, Path.cwd(), source="the application's arguments")
    config = load_config(arguments.config)
    full_batches = sum(model.max_batch or 64 for model in config.models.values())
    scale: dict[str, Any] = {"num_replicas": arguments.replicas}
    if arguments.max_replicas:
        bounds = {"min_replicas": arguments.replicas, "max_replicas": arguments.max_replicas}
        scale = {"autoscaling_config": {**bounds, "target_ongoing_requests": full_batches}}
    deployment = serve.deployment(
        name="trtpool",
        ray_actor_options={"num_cpus": arguments.cpus, "num_gpus": arguments.gpus or _gpus(config)},
        max_ongoing_requests=4 * full_batches,  # Ray's default, 5, would never fill a batch
        request_router_config=RequestRouterConfig(request_router_class=AnyNodeRouter),  # type: ignore[arg-type]
        health_check_period_s=3,  # three failures in a row replace the replica
        graceful_shutdown_timeout_s=config.timeouts.drain,
        logging_config={"enable_access_log": False},
        **scale,
    )
    return deployment(Replica).bind(str(arguments.config))


def _gpus(config: PoolConfig) -> int:
    if config.devices != "auto":
        return int(config.devices != "cpu")
    # `serve run` builds the application before it connects to a cluster, and by default starts one here.
    if ray.cluster_resources().get("GPU") if ray.is_initialized() else visible_gpus():
        return 1
    log.warning("no GPU is in sight, so the pools run on the CPU; gpus=1 puts them on GPU nodes")
    return 0


class AnyNodeRouter(FIFOMixin, RequestRouter):
    """Offers two replicas at random, of which Ray takes the less busy.

    Ray's own router stays on the proxy's node until that replica is full. With room for several batches
    in each replica, every other GPU would idle.
    """

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        return [random.sample(candidate_replicas, min(2, len(candidate_replicas)))]


class Replica:
    async def __init__(self, config_path: str) -> None:  # type: ignore[misc]  # Ray Serve awaits it
        self._resources = AsyncExitStack()
        config = load_config(config_path)
        pool = await asyncio.to_thread(self._resources.enter_context, start_pool(config))
        client = await self._resources.enter_async_context(pool.async_client())
        self._service = Service(client, config.gateway)

    async def __call__(self, request: Request) -> Response:
        status, headers, parts = await self._respond(request)
        return Response(b"".join(parts), status, headers)

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this. The pool replaces its own workers sooner."""
        if not await self._service.ready():
            raise UnavailableError("this replica's pool has a model with no working worker")

    async def __del__(self) -> None:  # Ray Serve awaits it once the replica's requests have ended
        await self._resources.aclose()

    async def _respond(self, request: Request) -> rest.Reply:
        path = request.scope["path"].removeprefix(request.scope["root_path"].rstrip("/"))
        # Ray's proxy owns the port, so the rule that other machines need a token is kept per request.
        is_local = request.client is not None and is_loopback(request.client.host)
        if not (is_local or self._service.token or path in rest.PROBES):
            return rest.refuse(UnauthorizedError("requests from other machines need gateway.token_file"))
        pieces = request.stream()
        return await rest.respond(
            self._service, request.method, path, request.headers, lambda: anext(pieces, b"")
        )
