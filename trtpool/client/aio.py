"""AsyncPoolClient."""

import asyncio
import contextlib
import io
import os
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any, Self

from trtpool import protocol
from trtpool.client.base import BaseClient, File, deadline_after, encode, map_window, no_room
from trtpool.client.ledger import NEVER, Call
from trtpool.client.request import Request, snapshot
from trtpool.client.session import Session
from trtpool.errors import PoolError, UnavailableError
from trtpool.spec import ModelSpec
from trtpool.tensors import Tensors


class _Answer(asyncio.Future[Any]):
    """Cancelling it, or the task that awaits it, cancels the job."""

    def __init__(self, session: Session, deadline: float) -> None:
        super().__init__()
        self._session, self._thread = session, threading.get_ident()
        self.call: Call | None = Call(self.settle, deadline)

    def settle(self, outcome: Any) -> None:
        self.call = None
        if threading.get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.get_loop().call_soon_threadsafe(self.settle, outcome)
        elif not self.done():
            (self.set_exception if isinstance(outcome, PoolError) else self.set_result)(outcome)

    def cancel(self, msg: Any = None) -> bool:
        if call := self.call:
            self._session.cancel(call)
        return super().cancel(msg)


class AsyncPoolClient(BaseClient):
    """PoolClient for asyncio. The event loop reads the replies itself; use it from one loop at a time."""

    def __init__(
        self, address: str | None = None, *, key: File | None = None, server_key: File | None = None
    ) -> None:
        super().__init__(address, key=key, server_key=server_key)
        self._attached: tuple[Session, asyncio.AbstractEventLoop] | None = None
        self._deferred: set[asyncio.Task[Tensors]] = set()
        """Jobs that `submit` could not send at once."""

    def submit(
        self, batch: Any, *, model: str | None = None, timeout: float | None = None, priority: int = 0
    ) -> asyncio.Future[Tensors]:
        """Start a job at once, and return its future. The caller may then overwrite the batch.

        It cannot wait for room, so when there is none it keeps a copy of the batch; `infer` and `map` wait.
        """
        deadline = deadline_after(timeout, priority)
        if (
            (session := self._ready_session())
            and not self._queue.locked()
            and (answer := self._try(session, encode(session, batch, model), deadline, priority))
        ):
            return answer
        task = asyncio.create_task(
            self.infer(snapshot(batch), model=model, timeout=timeout, priority=priority)
        )
        self._deferred.add(task)
        task.add_done_callback(self._deferred.discard)
        return task

    async def infer(
        self, batch: Any, *, model: str | None = None, timeout: float | None = None, priority: int = 0
    ) -> Tensors:
        answer, _ = await self._submit(batch, model, timeout, priority)
        result: Tensors = await answer
        return result

    async def map(
        self,
        batches: Iterable[Any] | AsyncIterable[Any],
        *,
        model: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        window: int | None = None,
    ) -> AsyncIterator[Tensors]:
        answers: deque[_Answer] = deque()
        source = aiter(batches) if isinstance(batches, AsyncIterable) else _each(batches)
        try:
            while True:
                try:
                    answer, request = await self._submit(await anext(source), model, timeout, priority)
                except StopAsyncIteration:
                    break
                except Exception:
                    while answers:
                        yield await answers.popleft()
                    raise
                answers.append(answer)
                limit = map_window(window, request)
                while len(answers) >= limit or (answers and answers[0].done()):
                    yield await answers.popleft()
            while answers:
                yield await answers.popleft()
        finally:
            for answer in answers:
                if not answer.cancel() and not answer.cancelled():
                    answer.exception()  # Or asyncio would log it as never retrieved.

    async def _submit(
        self, batch: Any, model: str | None, timeout: float | None, priority: int
    ) -> tuple[_Answer, Request]:
        deadline = deadline_after(timeout, priority)
        session = self._ready_session() or await self._attach()
        if not session.specs and not await self._wait(session, lambda: bool(session.specs), deadline):
            raise UnavailableError(f"the pool at {self._address} is still loading its models")
        if _names_files(batch):
            request = await asyncio.to_thread(encode, session, batch, model)
        else:
            request = encode(session, batch, model)
        answer = None if self._queue.locked() else self._try(session, request, deadline, priority)
        while answer is None:
            if not await self._wait(session, session.has_room, deadline):
                raise no_room()
            answer = self._try(session, request, deadline, priority)
        return answer, request

    def _try(self, session: Session, request: Request, deadline: float, priority: int) -> _Answer | None:
        answer = _Answer(session, deadline)
        assert answer.call
        if empty := request.plan.empty_result:
            answer.settle(empty.views(bytearray()))
        elif not session.try_submit(request, answer.call, int(priority)):
            return None
        return answer

    async def _wait(self, session: Session, is_done: Callable[[], bool], deadline: float) -> bool:
        """Waiters stand in a queue, so that each reply wakes one of them and not all."""
        loop, progress = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(progress.set)

        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(None if deadline == NEVER else deadline - time.monotonic()),
                self._queue,
            ):
                session.on_progress = wake
                try:
                    while not (is_done() or session.error):
                        await progress.wait()
                        progress.clear()
                finally:
                    session.on_progress = None
        session.check()
        return is_done()

    def _ready_session(self) -> Session | None:
        session = self._session
        is_attached = self._attached == (session, asyncio.get_running_loop())
        return session if is_attached and session and session.specs and not session.error else None

    async def _attach(self) -> Session:
        loop = asyncio.get_running_loop()
        session = self._session
        if session is None or session.error:
            session = await asyncio.to_thread(self._connect)
        if self._attached != (session, loop):
            session.check()
            # A copy of the descriptor: the session closes its own, whose number may then be reused.
            handle = io.FileIO(os.dup(session.link.fileno()))

            def read(session: Session = session) -> None:
                if not session.reader.read_now():
                    self._detach(loop, handle)

            loop.add_reader(handle, read)
            self._attached, self._handle, self._queue = (session, loop), handle, asyncio.Lock()
        return session

    @staticmethod
    def _detach(loop: asyncio.AbstractEventLoop, handle: Any) -> None:
        if not handle.closed:
            loop.remove_reader(handle)
            handle.close()

    def _forget_connection(self) -> None:
        super()._forget_connection()
        if self._attached:
            self._handle.close()

    async def models(self) -> dict[str, ModelSpec]:
        return dict((await self._attach()).specs)

    async def status(self) -> dict[str, Any]:
        status: dict[str, Any] = await self._ask(protocol.STATUS)
        return status

    async def reload(self) -> None:
        await self._ask(protocol.RELOAD)

    async def _ask(self, kind: int) -> Any:
        session = await self._attach()
        answer = _Answer(session, NEVER)
        assert answer.call
        session.ask(kind, answer.call)
        return await answer

    async def close(self, wait: bool = True) -> None:
        try:
            if wait and self._deferred:
                await asyncio.wait(self._deferred)
            if wait and self._session and not self._session.error:
                with contextlib.suppress(PoolError):
                    session = await self._attach()
                    await self._wait(session, session.is_settled, NEVER)
        finally:
            self._disconnect()
            if self._attached:
                self._detach(self._attached[1], self._handle)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await self.close(wait=kind is None)


def _names_files(batch: Any) -> bool:
    items = batch if isinstance(batch, list | tuple) else (batch,)
    return any(isinstance(item, str | os.PathLike) for item in items)


async def _each(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
