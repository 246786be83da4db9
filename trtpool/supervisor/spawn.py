"""Start a child process that dies with the supervisor, and says why when it fails."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnProcess
from typing import Any

import msgpack

from trtpool import errors, linux, logs, protocol
from trtpool.channel import Channel
from trtpool.errors import PoolError
from trtpool.logs import log


def spawn(
    name: str, log_style: str, body: Callable[..., None], arguments: tuple[Any, ...]
) -> tuple[SpawnProcess, Channel]:
    """`body` gets the other end of the channel, and then the arguments."""
    ours, theirs = socket.socketpair()
    process = SpawnProcess(
        target=_child_main, args=(theirs, os.getpid(), log_style, body, arguments), name=name
    )
    try:
        with theirs, _ctrl_c_blocked():
            process.start()
    except OSError:
        ours.close()
        raise
    return process, Channel(ours)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}  # Most real-time signals have none.
    return f"was ended by {names.get(-code, f'signal {-code}')}"


@contextlib.contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A child inherits this, and so is safe from the terminal until it has a session of its own."""
    resource_tracker.ensure_running()  # Starting it would lift the block.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _child_main(
    connection: socket.socket,
    parent: int,
    log_style: str,
    body: Callable[..., None],
    arguments: tuple[Any, ...],
) -> None:
    linux.die_with_parent(parent)
    os.setsid()  # Ctrl-C is for the supervisor, which lets its children finish their work.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sys.stdout = sys.stderr  # What a hook prints must not end up among the results of `trtpool infer`.
    logs.configure(log_style)
    channel = Channel(connection)
    try:
        body(channel, *arguments)
    except Exception as error:
        if not isinstance(error, PoolError):
            log.exception("unexpected error")
            error = PoolError(repr(error))
        with contextlib.suppress(OSError):
            channel.send_now(msgpack.packb((protocol.BROKEN, *errors.to_wire(error))))
        sys.exit(1)
