"""Clients on other machines: a ZeroMQ ROUTER, with CURVE if it is configured."""

import contextlib
from pathlib import Path
from typing import Any

import msgpack
import zmq
from zmq.auth.thread import ThreadAuthenticator

from trtpool import linux, payload, protocol, tcp
from trtpool.address import Address
from trtpool.arena import Arena
from trtpool.config.pool import CurveConfig
from trtpool.errors import ConfigError, PoolError, ProtocolError
from trtpool.lending import Lender
from trtpool.protocol import Block
from trtpool.spin import has_message
from trtpool.supervisor.desk import Desk
from trtpool.supervisor.jobs import Job
from trtpool.supervisor.peers import Peer
from trtpool.supervisor.site import Site
from trtpool.tensors import parse_layout

MESSAGES_PER_TURN = 256


class AuthorisedKeys:
    """Reads the folder at each connection, so adding or deleting a .key file needs no reload."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def callback(self, domain: str, key: bytes) -> bool:
        for path in self._folder.iterdir() if self._folder.is_dir() else [self._folder]:
            with contextlib.suppress(ConfigError):
                if path.suffix.lower() == ".key" and tcp.read_keys(path)[0] == key:
                    return True
        return False


class Router:
    def __init__(
        self, site: Site, desk: Desk, curve: CurveConfig | None, cleanup: contextlib.ExitStack
    ) -> None:
        self._site, self._desk = site, desk
        linux.reuse_freed_memory()
        self.peers: dict[bytes, TcpPeer] = {}
        # A context of its own keeps large transfers and encryption off the threads that carry batches.
        context = zmq.Context(io_threads=4)
        cleanup.callback(context.destroy, linger=1000)
        self.socket = context.socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.socket.maxmsgsize = max(desk.limits.job_bytes, protocol.MAX_HEADER_BYTES) + 64
        self.socket.sndhwm = 2 * desk.limits.client_jobs + 1000
        if curve:
            authenticator = ThreadAuthenticator(context)
            authenticator.configure_curve_callback(credentials_provider=AuthorisedKeys(curve.clients))
            authenticator.start()
            cleanup.callback(authenticator.stop)
            tcp.use_secret(self.socket, curve.secret_key)
            self.socket.curve_server = True
        site.loop.watch(self.socket.fileno(), self.read)

    def listen(self, address: Address) -> str:
        """Returns the address with its real port."""
        tcp.configure(self.socket, address.host)
        try:
            self.socket.bind(address.text.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise ConfigError(f"listen: cannot listen on {address}: {error.strerror}") from None
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def read(self) -> bool:
        """True if there may be more. The loop calls this too: a send can swallow the descriptor's signal."""
        for turn in range(MESSAGES_PER_TURN):
            if not has_message(self.socket):
                return turn > 0
            route, header, *frames = self.socket.recv_multipart(copy=False)
            peer = self.peers.get(route.bytes) or TcpPeer(self, route.bytes, self._site, self._desk)
            peer.frames = frames
            try:
                self._desk.hear(peer, [_decode(header.buffer)])
            except ProtocolError as error:
                self._desk.expel(peer, error)
            peer.frames = []
        return True


def _decode(header: memoryview) -> Any:
    if len(header) > protocol.MAX_HEADER_BYTES:
        raise ProtocolError(f"a message is longer than {protocol.MAX_HEADER_BYTES} bytes")
    try:
        return msgpack.unpackb(header, use_list=False, **protocol.UNTRUSTED)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message is not valid: {error!r}") from None


class TcpPeer(Peer):
    """The supervisor keeps an arena on the client's behalf, so that workers need not know the difference."""

    is_local = False

    def __init__(self, router: Router, route: bytes, site: Site, desk: Desk) -> None:
        super().__init__(site, next(desk.numbers), desk.limits.job_bytes)
        self._router, self._route = router, route
        self._arena = Arena(self.first_segment, self.add_segment, self.drop_segment)
        self._lender = Lender(self._arena)
        self._results: list[tuple[bytes, Any]] = []
        self.frames: list[zmq.Frame] = []
        router.peers[route] = self

    def measure(self, data: Any, result: Any) -> tuple[int, int]:
        match data, self.frames, result or 0:
            case (bytes(), [], int(room)) if room >= 0:
                return len(data), room
            case (None, [frame], int(room)) if room >= 0:
                return len(frame), room
        raise ProtocolError("a job over TCP needs its payload in the message or in one frame")

    def place(self, data: Any, result: Any) -> tuple[bytes | Block, Block | None]:
        if data is None:
            data = self._lender.allocate(len(self.frames[0]))
            payload.write_bytes(self.frames[0].buffer, self._arena.view(data))
        try:
            return data, self._lender.allocate(result) if result else None
        except PoolError:
            self._free(data)
            raise

    def finish(self, job: Job) -> None:
        super().finish(job)
        self._free(*job.request[1:])

    def _free(self, *blocks: bytes | Block | None) -> None:
        for block in blocks:
            if type(block) is tuple:
                self._arena.free(block)

    def release(self) -> None:
        # The arena and this peer refer to each other, so its memory would wait for the garbage collector.
        self._results.clear()
        if self._sizes:
            self._lender.take_back()
            self._arena.trim(0)
        super().release()  # Drops those that results are still being sent from.

    def send_result(self, job: Job, layout: bytes, data: Any) -> None:
        if data is not None:
            super().send_result(job, layout, data)
        elif not self.is_gone:
            nbytes = parse_layout(layout).nbytes
            result = memoryview(self._lender.keep_result(job.request[2], nbytes))[:nbytes]
            job.request = *job.request[:2], None  # The block is ZeroMQ's until it has been sent.
            self._results.append((msgpack.packb((protocol.DONE, job.id, layout, None)), result))

    def ping(self) -> None:
        self._lender.take_back()
        self._arena.trim()
        super().ping()

    def flush(self) -> None:
        messages = [(b"".join(self.outbox),), *self._results] if self.outbox else list(self._results)
        self.outbox.clear()
        self._results.clear()
        try:
            for frames in messages:
                self._router.socket.send_multipart((self._route, *frames), zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            raise ConnectionError(error) from None

    def hang_up(self) -> None:
        del self._router.peers[self._route]
