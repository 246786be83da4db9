"""The front desk: answers what clients say, whichever way they are connected."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trtpool import protocol
from trtpool.config.pool import Limits
from trtpool.errors import DeadlineError, InputError, OverloadedError, PoolError, ProtocolError
from trtpool.logs import log
from trtpool.protocol import Message
from trtpool.supervisor.jobs import Job
from trtpool.supervisor.peers import Peer

if TYPE_CHECKING:
    from trtpool.supervisor.main import Supervisor


class Cancelled(PoolError):
    """Only the statistics see this: the caller's future is cancelled already."""


class Desk:
    def __init__(self, pool: "Supervisor", limits: Limits) -> None:
        self.peers: set[Peer] = set()
        self.limits = limits
        self.numbers = itertools.count(1)
        self.at_next_ping: list[Callable[[], None]] = []
        self._pool = pool
        self._most_bytes = limits.client_bytes + 2 * limits.job_bytes
        self._unflushed: set[Peer] = set()

    def hear(self, peer: Peer, messages: list[Any]) -> None:
        now = time.monotonic()
        try:
            for message in messages:
                match message:
                    case (protocol.SUBMIT, int(), str(), bytes(), _, _, None | float() | int(), int()) if (
                        peer.is_greeted
                    ):
                        self._submit(peer, message, now)
                    case _:
                        self._other(peer, message)
        except PoolError as error:
            self.expel(peer, error)

    def _submit(self, peer: Peer, message: Message, now: float) -> None:
        _, job_id, model, layout, data, result, timeout, priority = message
        if job_id in peer.jobs or abs(priority) > protocol.MAX_PRIORITY:
            raise ProtocolError("a job's id is in use, or its priority is out of range")
        limits = self.limits
        nbytes, result_bytes = peer.measure(data, result)
        try:
            if max(nbytes, result_bytes) > limits.job_bytes:
                raise InputError(f"the job is larger than limits.job_bytes ({int(limits.job_bytes)})")
            # A client's last job may pass its limit, and its threads' jobs may arrive in another order.
            if len(peer.jobs) >= limits.client_jobs or peer.nbytes >= self._most_bytes:
                raise OverloadedError("this client has more in flight than the pool's limits allow")
            crew = self._pool.open_crew()
            form = crew.forms.get(model, layout, nbytes)
            request = (layout, *peer.place(data, result))
        except PoolError as error:
            self.tell(peer).refuse(job_id, error)
            return
        deadline = None if timeout is None else now + timeout
        job = peer.jobs[job_id] = Job(
            peer, job_id, form, request, now, deadline, priority, nbytes + result_bytes
        )
        peer.nbytes += job.nbytes
        crew.scheduler.submit(job)

    def _other(self, peer: Peer, message: Any) -> None:
        match message:
            case (protocol.HELLO, version) if not peer.is_greeted:
                self._greet(peer, version)
            case _ if not peer.is_greeted:
                raise ProtocolError("a client must begin with HELLO")
            case (protocol.CANCEL, int(job_id), bool(late)):
                if job := peer.jobs.get(job_id):
                    job.scheduler.fail(
                        job,
                        DeadlineError("the job timed out") if late else Cancelled("the job was cancelled"),
                    )
            case (protocol.SEGMENT, int(number)):
                peer.add_segment(number, peer.take_file())
            case (protocol.DROP, int(number)) if peer.is_local:
                peer.drop_segment(number)
            case (protocol.STATUS, int(request)):
                self.tell(peer).send((protocol.ANSWER, request, self._pool.status()))
            case (protocol.RELOAD, int(request)) if not peer.is_local:
                self.tell(peer).refuse(
                    request, PoolError("a pool takes `reload` only over an ipc:// address, or as SIGHUP")
                )
            case (protocol.RELOAD, int(request)):

                def answer(error: PoolError | None) -> None:
                    if error:
                        self.tell(peer).refuse(request, error)
                    else:
                        self.tell(peer).send((protocol.ANSWER, request, None))

                self._pool.reload(answer)
            case _:
                raise ProtocolError("a message is of no known kind or shape")

    def _greet(self, peer: Peer, version: object) -> None:
        if version != protocol.VERSION:
            raise ProtocolError(
                f"the pool speaks protocol {protocol.VERSION}; install the same trtpool on both sides"
            )
        limits = self.limits
        if len(self.peers) >= limits.clients:
            raise OverloadedError(f"the pool already has limits.clients ({limits.clients}) clients")
        self.peers.add(peer)
        peer.is_greeted = True
        peer.send(
            (
                protocol.WELCOME,
                peer.first_segment,
                limits.client_jobs,
                int(limits.client_bytes),
                int(limits.job_bytes),
            )
        )
        self.announce([peer])

    def announce(self, peers: "list[Peer] | None" = None) -> None:
        """Tell clients which models there are."""
        specs = [spec.to_wire() for spec in self._pool.specs.values()]
        for peer in peers or self.peers:
            self.tell(peer).send((protocol.MODELS, specs))

    def tell(self, peer: Peer) -> Peer:
        """The peer, marked to be flushed: all its replies of one turn of the loop go out in one write."""
        self._unflushed.add(peer)
        return peer

    def deliver(self, jobs: list[Job], now: float) -> None:
        stats = self._pool.site.stats.models
        for job in jobs:
            peer = job.client
            peer.finish(job)
            self._unflushed.add(peer)
            stats[job.form.model].count_job(job, now)
        jobs.clear()

    def flush(self) -> None:
        while self._unflushed:
            peer = self._unflushed.pop()
            if peer.is_gone:
                peer.outbox.clear()
                peer.release()
                continue
            try:
                peer.flush()
            except OSError:
                self.see_off(peer)

    @property
    def is_flushed(self) -> bool:
        return not any(peer.is_behind for peer in self.peers)

    def ping(self) -> None:
        """Shows clients that the pool is alive, and finds the TCP clients that are not."""
        for peer in self.peers:
            self.tell(peer).ping()
        while self.at_next_ping:
            self.at_next_ping.pop()()

    def expel(self, peer: Peer, error: PoolError) -> None:
        log.warning("disconnected a client: %s", error)
        peer.refuse(None, error)
        with contextlib.suppress(OSError):
            peer.flush()
        self.see_off(peer)

    def see_off(self, peer: Peer) -> None:
        if not peer.is_gone:
            peer.is_gone = True
            self.peers.discard(peer)
            peer.hang_up()
            for job in peer.jobs.values():
                job.scheduler.fail(job, Cancelled("the client is gone"))
            peer.release()
