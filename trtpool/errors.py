"""Every way trtpool can fail. The class says whose fault it is; the message says what to do."""


class PoolError(Exception):
    """Base class of every trtpool failure."""


class InputError(PoolError, ValueError):
    """The job does not fit the model. Sending it again will not help."""


class UnknownModelError(InputError):
    """The pool serves no model of that name."""


class DeadlineError(PoolError, TimeoutError):
    """The job did not finish within its time-out."""


class OverloadedError(DeadlineError):
    """The pool had no room for the job, or the client, in time. The job never ran."""


class UnavailableError(PoolError, ConnectionError):
    """No pool answers, it is shutting down, or it has no worker left."""


class ProtocolError(PoolError):
    """The other side sent a message that breaks the protocol."""


class JobError(PoolError):
    """The model or a hook failed on this job."""


class WorkerCrashError(JobError):
    """The job killed or hung its worker each time it ran alone."""


class ConfigError(PoolError, ValueError):
    """A setting is wrong."""


class DeviceError(PoolError):
    """The GPU, its driver or one of its libraries cannot be used."""


class EngineError(PoolError):
    """A model file cannot be loaded."""


class BuildError(EngineError):
    """A model cannot be exported, converted or built, or the result is not accurate enough."""


def to_wire(error: PoolError) -> tuple[str, str]:
    # A file name that is not UTF-8 leaves surrogates in the text, which no message can carry.
    return type(error).__name__, str(error).encode(errors="backslashreplace").decode()


def from_wire(kind: str, message: str) -> PoolError:
    """The inverse of `to_wire`. A kind that is not defined above arrives as a plain PoolError."""
    return _KINDS.get(kind, PoolError)(message)


_KINDS: dict[str, type[PoolError]] = {
    name: kind for name, kind in globals().copy().items() if isinstance(kind, type)
}
