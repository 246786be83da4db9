"""What the blocking and the asyncio client share: connecting, reconnecting, and checking a job."""

import math
import os
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trtpool import address as addresses
from trtpool.client.ledger import NEVER
from trtpool.client.links import CONNECT_SECONDS, TcpLink, UnixLink
from trtpool.client.request import Request
from trtpool.client.session import Session
from trtpool.errors import ConfigError, InputError, OverloadedError, UnavailableError
from trtpool.protocol import MAX_PRIORITY
from trtpool.spec import find_model
from trtpool.tensors import Array, dtype_of, name_of

File = str | os.PathLike[str]

MAP_WINDOW = 256
MAP_BYTES = 160 << 20
_NUMBERS = (float, int, np.floating, np.integer)


class BaseClient:
    def __init__(
        self, address: str | None = None, *, key: File | None = None, server_key: File | None = None
    ) -> None:
        """Connects on first use, and again on the next use after a connection is lost.

        `key` is this client's secret key and `server_key` the pool's public one, for a pool with `curve:`.
        """
        self._address = addresses.parse(address or addresses.default())
        if (key is None) != (server_key is None):
            raise ConfigError(
                "CURVE needs both `key` (this client's secret) and `server_key` (the pool's public key)"
            )
        self._keys = (Path(key), Path(server_key)) if key and server_key else (None, None)
        self._session: Session | None = None
        self._connecting = threading.Lock()
        self._is_closed = False
        self._pool: object = None
        self._finalizer: weakref.finalize[..., BaseClient] | None = None
        _clients.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a client of the same pool, with a connection of its own."""
        key, server_key = self._keys
        return partial(type(self), key=key, server_key=server_key), (self._address.text,)

    def buffer(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """An uninitialised array that a pool on this machine reads where it lies, with no copy.

        Submitted as a model's only input, it must stay unchanged until that job is done. It is freed
        like any other array.
        """
        dtype = dtype_of(name_of(np.dtype(dtype)))
        shape = tuple(np.atleast_1d(shape).tolist())
        if not all(type(size) is int and size >= 0 for size in shape):
            raise InputError(f"a buffer's shape needs whole numbers, 0 or more, not {shape}")
        session = self._connect()
        try:
            return np.ndarray(shape, dtype, session.new_buffer(math.prod(shape) * dtype.itemsize))
        except BaseException:
            session.recover()
            raise

    def _connect(self) -> Session:
        session = self._session
        if session and not session.error:
            return session
        with self._connecting:
            if self._is_closed:
                raise UnavailableError("the client is closed")
            if self._session is None or self._session.error:
                self._session = self._open()
            return self._session

    def _open(self) -> Session:
        where = self._address
        try:
            link = UnixLink(where.path) if where.path else TcpLink(where, *self._keys)
        except OSError as error:
            raise UnavailableError(
                f"cannot reach a pool at {where}: {error.strerror or error}; is `trtpool serve` running?"
            ) from None
        session = Session(where.text, link)
        if self._finalizer:
            self._finalizer.detach()
        # `interrupt` takes no lock, so it is safe in whichever thread collects this client.
        self._finalizer = weakref.finalize(self, link.interrupt)
        if not session.wait(lambda: session.is_greeted, time.monotonic() + CONNECT_SECONDS):
            session.end(
                UnavailableError(f"cannot reach a pool at {where}: no answer in {CONNECT_SECONDS:g} s")
            )
            session.check()
        return session

    def _with_models(self, deadline: float) -> Session:
        session = self._connect()
        if not session.specs and not session.wait(lambda: bool(session.specs), deadline):
            raise UnavailableError(f"the pool at {self._address} is still loading its models")
        return session

    def _disconnect(self) -> None:
        with self._connecting:
            self._is_closed = True
            if session := self._session:
                session.end(UnavailableError("the client is closed"))
                session.reader.thread.join(1)  # It cannot end under a signal handler that interrupted a read.

    def _forget_connection(self) -> None:
        """In a forked child. The connection is the parent's, and must end when the parent does."""
        self._connecting = threading.Lock()
        if self._finalizer:
            self._finalizer.detach()
        if session := self._session:
            session.disown()
            self._session = None


def encode(session: Session, batch: Any, model: str | None) -> Request:
    session.catch_up()
    try:
        return session.encoders[find_model(session.specs, model).name].encode(batch)
    except (InputError, KeyError):
        specs = session.specs
        session.reader.read_now()  # There may just have been a reload.
        if session.specs is specs:
            raise
        return encode(session, batch, model)


def deadline_after(timeout: float | None, priority: int) -> float:
    """Also checks the options that every job has."""
    if priority != 0 and not (isinstance(priority, int | np.integer) and abs(int(priority)) <= MAX_PRIORITY):
        raise InputError(
            f"priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}, not {priority!r}"
        )
    if timeout is None:
        return NEVER
    if not (isinstance(timeout, _NUMBERS) and timeout >= 0):
        raise InputError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
    return time.monotonic() + float(timeout) if timeout < threading.TIMEOUT_MAX / 2 else NEVER


def no_room() -> OverloadedError:
    return OverloadedError(
        "the job found no room within its time-out: this client has limits.client_jobs or "
        "limits.client_bytes in flight already"
    )


def map_window(window: int | None, request: Request) -> int:
    """By default, as many jobs as keep a GPU busy without the memory growing out of the CPU's caches."""
    if window is not None and window < 1:
        raise InputError(f"window must be at least 1, not {window!r}")
    return window or max(4, min(MAP_WINDOW, MAP_BYTES // (request.nbytes + request.plan.result_bytes + 1)))


def _after_fork() -> None:
    for client in _clients:
        client._forget_connection()


_clients: weakref.WeakSet[BaseClient] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
