"""PoolClient."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

from trtpool import protocol
from trtpool.client.base import BaseClient, deadline_after, encode, map_window, no_room
from trtpool.client.future import JobFuture
from trtpool.client.ledger import NEVER
from trtpool.client.request import Request
from trtpool.errors import PoolError
from trtpool.spec import ModelSpec
from trtpool.tensors import Tensors


class PoolClient(BaseClient):
    """Sends jobs to a pool. Any number of threads may share one, and it survives a fork.

    A `batch` is an array, a dict of arrays by input name, or for an `image:` model a list of encoded
    pictures, paths or OpenCV arrays. `timeout` is in seconds and covers the whole job, waiting for room
    included. Jobs of higher `priority` run first.
    """

    def submit(
        self, batch: Any, *, model: str | None = None, timeout: float | None = None, priority: int = 0
    ) -> Future[Tensors]:
        """Start a job. The batch has been copied when this returns, unless it is a `buffer`."""
        return self._submit(batch, model, timeout, priority, is_watched=True)[0]

    def infer(
        self, batch: Any, *, model: str | None = None, timeout: float | None = None, priority: int = 0
    ) -> Tensors:
        """Run a job and wait for its result. The batch must stay as it is until then."""
        future, _ = self._submit(batch, model, timeout, priority, is_watched=False, is_kept=timeout is None)
        try:
            result: Tensors = future.result()
            return result
        except KeyboardInterrupt:
            future.cancel()
            raise

    def map(
        self,
        batches: Iterable[Any],
        *,
        model: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        window: int | None = None,
    ) -> Iterator[Tensors]:
        """The results in order, with at most `window` jobs in flight. Stopping early cancels those."""
        futures: deque[JobFuture] = deque()
        # With a time-out, a result that lay unread while the caller was busy would count as late.
        jobs = (self._submit(batch, model, timeout, priority, timeout is not None) for batch in batches)
        try:
            while True:
                try:
                    future, request = next(jobs)
                except StopIteration:
                    break
                except Exception:
                    # The results before a bad batch, or a failed source, come before its error.
                    while futures:
                        yield futures.popleft().result()
                    raise
                futures.append(future)
                limit = map_window(window, request)
                while len(futures) >= limit or (futures and futures[0].call is None):
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            for unwanted in futures:
                unwanted.cancel()

    def _submit(
        self,
        batch: Any,
        model: str | None,
        timeout: float | None,
        priority: int,
        is_watched: bool,
        is_kept: bool = False,
    ) -> tuple[JobFuture, Request]:
        deadline = deadline_after(timeout, priority)
        session = self._with_models(deadline)
        future = JobFuture(self, session, deadline, is_watched)
        assert future.call
        try:
            request = encode(session, batch, model)
            request.is_kept = is_kept
            if empty := request.plan.empty_result:
                future.settle(empty.views(bytearray()))
                return future, request
            while not session.try_submit(request, future.call, int(priority)):
                # Another thread may take the room first, so only the clock says that the time is up.
                if not session.wait(session.has_room, deadline) and time.monotonic() >= deadline:
                    raise no_room()
        except BaseException:
            future.give_up()
            raise
        return future, request

    def models(self) -> dict[str, ModelSpec]:
        """What each model takes and gives. Empty while the pool is starting."""
        session = self._connect()
        session.reader.read_now()
        return dict(session.specs)

    def status(self) -> dict[str, Any]:
        """What `trtpool status --json` prints."""
        status: dict[str, Any] = self._ask(protocol.STATUS)
        return status

    def reload(self) -> None:
        """Have the pool apply its config file anew. Returns once the new workers have taken over."""
        self._ask(protocol.RELOAD)

    def _ask(self, kind: int) -> Any:
        session = self._connect()
        future = JobFuture(self, session, NEVER, is_watched=False)
        assert future.call
        try:
            session.ask(kind, future.call)
        except BaseException:
            future.give_up()
            raise
        return future.result()

    def close(self, wait: bool = True) -> None:
        """Disconnect: after the jobs in flight are done or, without `wait`, failing them."""
        try:
            if wait and (session := self._session):
                with contextlib.suppress(PoolError):
                    session.wait(session.is_settled)
        finally:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close(wait=kind is None)
