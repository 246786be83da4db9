"""The future that `submit` returns."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from functools import cache
from typing import Any

from trtpool.client import interrupts
from trtpool.client.ledger import NEVER, Call
from trtpool.client.session import Session
from trtpool.errors import PoolError
from trtpool.logs import log


class JobFuture(Future[Any]):
    """It can be cancelled until it is done, and its callbacks run on a thread that serves no connection."""

    def __init__(self, client: object, session: Session, deadline: float, is_watched: bool) -> None:
        super().__init__()
        self._client = client  # A client closes when it is collected.
        self._session = session
        self.call: Call | None = Call(self.settle, deadline, is_watched)

    def settle(self, outcome: Any) -> None:
        self.call = self._client = None  # Ends the cycle, so that a result is freed as soon as it is dropped.
        try:  # noqa: SIM105 (suppress costs a microsecond)
            (self.set_exception if isinstance(outcome, PoolError) else self.set_result)(outcome)
        except InvalidStateError:
            pass

    def result(self, timeout: float | None = None) -> Any:
        return self._when_done(super().result, timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error: BaseException | None = self._when_done(super().exception, timeout)
        return error

    def _when_done(self, get: Callable[[float | None], Any], timeout: float | None) -> Any:
        try:
            return get(self._attend(timeout))
        except BaseException as error:
            interrupts.release(self._condition)
            self._session.recover()
            if type(error) is RuntimeError and isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None  # Ctrl-C came just as Condition.wait let go of its lock.
            raise

    def _attend(self, timeout: float | None) -> float | None:
        """Read the reply in this thread if possible. Returns the time that is left to wait."""
        if (call := self.call) is None:
            return timeout
        if self._session.is_disowned:
            self._session.check()
        deadline = NEVER if timeout is None else time.monotonic() + timeout
        self._session.reader.lead(
            lambda: self.call is None,
            min(deadline, call.deadline),
            may_spin=len(self._session.ledger.calls) == 1,
        )
        if self.call:
            self._session.watch(call)
        return None if timeout is None else deadline - time.monotonic()

    def cancel(self) -> bool:
        cancelled = super().cancel()
        call, self.call = self.call if cancelled else None, None
        if call:
            with contextlib.suppress(RuntimeError):  # Another thread has.
                self.set_running_or_notify_cancel()  # Wakes concurrent.futures.wait.
            self._session.cancel(call)
        return cancelled

    def give_up(self) -> None:
        """Sending the job was interrupted, or failed."""
        self._session.recover()
        self.cancel()

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        adder = [threading.get_ident()]

        def hand_over(future: Future[Any]) -> None:
            if adder == [threading.get_ident()]:
                fn(future)  # It was done already.
            else:
                with contextlib.suppress(RuntimeError):  # Python is exiting.
                    _callback_thread(os.getpid()).submit(_call, fn, future)

        super().add_done_callback(hand_over)
        adder.clear()


def _call(callback: Callable[[Future[Any]], object], future: Future[Any]) -> None:
    try:
        callback(future)
    except Exception:
        log.exception("a future's callback raised")


@cache
def _callback_thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "trtpool-callbacks")
