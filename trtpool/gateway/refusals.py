"""The failures that only a gateway has, and the HTTP and gRPC status of every failure."""

from typing import NamedTuple

from trtpool import errors
from trtpool.logs import log


class UnauthorizedError(errors.PoolError):
    def __init__(self, message: str = "send the pool's token as the header `Authorization: Bearer TOKEN`"):
        super().__init__(message)


class TooLargeError(errors.InputError):
    """The request is past one of the gateway's limits."""


class UnsupportedError(errors.InputError):
    """The request uses one of Triton's extensions that trtpool does not have."""


class Refusal(NamedTuple):
    http: int
    grpc: str
    message: str


NO_SHARED_MEMORY = (
    "Triton's shared-memory extensions are not supported; send tensors in the request, "
    "or use PoolClient, which shares memory by itself"
)
NO_MODEL_CONTROL = "models cannot be loaded or unloaded by request; edit the config and run `trtpool reload`"

_STATUSES: dict[type, tuple[int, str]] = {
    UnauthorizedError: (401, "UNAUTHENTICATED"),
    TooLargeError: (413, "RESOURCE_EXHAUSTED"),
    UnsupportedError: (400, "UNIMPLEMENTED"),
    errors.UnknownModelError: (404, "NOT_FOUND"),
    errors.InputError: (400, "INVALID_ARGUMENT"),
    errors.OverloadedError: (503, "UNAVAILABLE"),
    errors.UnavailableError: (503, "UNAVAILABLE"),
    errors.DeadlineError: (504, "DEADLINE_EXCEEDED"),
    errors.PoolError: (500, "INTERNAL"),
}


def refusal(error: Exception) -> Refusal:
    for kind in type(error).__mro__:
        if kind in _STATUSES:
            # Messages quote the request, and gRPC carries them in a header of limited size.
            return Refusal(*_STATUSES[kind], str(error)[:600])
    log.error("a request failed unexpectedly", exc_info=error)
    return Refusal(500, "INTERNAL", "the gateway failed; the pool's log says why")
