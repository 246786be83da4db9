"""Serve TensorRT engines from Python at the engine's own speed."""

from trtpool.client.aio import AsyncPoolClient
from trtpool.client.blocking import PoolClient
from trtpool.client.pool import Pool
from trtpool.errors import (
    BuildError,
    ConfigError,
    DeadlineError,
    DeviceError,
    EngineError,
    InputError,
    JobError,
    OverloadedError,
    PoolError,
    ProtocolError,
    UnavailableError,
    UnknownModelError,
    WorkerCrashError,
)

__version__ = "0.1.0"
__all__ = [
    "AsyncPoolClient",
    "BuildError",
    "ConfigError",
    "DeadlineError",
    "DeviceError",
    "EngineError",
    "InputError",
    "JobError",
    "OverloadedError",
    "Pool",
    "PoolClient",
    "PoolError",
    "ProtocolError",
    "UnavailableError",
    "UnknownModelError",
    "WorkerCrashError",
]
