"""Clients on other machines: a ZeroMQ ROUTER, with CURVE if it is configured."""

import contextlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from trtpool import linux, payload, protocol, tcp
from trtpool.address import Address
from trtpool.config.pool import CurveConfig
from trtpool.errors import ConfigError
from trtpool.spin import has_message
from trtpool.supervisor.desk import Desk
from trtpool.supervisor.remote import Arrival, TcpPeer
from trtpool.supervisor.site import Site

MESSAGES_PER_TURN = 256
BYTES_PER_TURN = 8 << 20
ASIDE_BYTES = 2 << 20
"""If a turn's payloads add up to this, another thread copies them to shared memory while the loop goes on."""
TURNS_ASIDE = 4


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
        self._turns: deque[tuple[list[Arrival], Future[None]]] = deque()
        self._copied = cleanup.enter_context(contextlib.closing(linux.Bell()))
        self._copiers = cleanup.enter_context(ThreadPoolExecutor(TURNS_ASIDE, "trtpool-tcp"))
        site.loop.watch(self.socket.fileno(), self.read)
        site.loop.watch(self._copied.fileno(), self._on_copied)
        cleanup.callback(site.loop.forget, self._copied.fileno())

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
        arrivals: list[Arrival] = []
        nbytes = 0
        while len(arrivals) < MESSAGES_PER_TURN and nbytes < BYTES_PER_TURN and has_message(self.socket):
            route, header, *frames = self.socket.recv_multipart(copy=False)
            peer = self.peers.get(route.bytes) or TcpPeer(self, route.bytes, self._site, self._desk)
            arrivals.append(Arrival(peer, header, frames))
            nbytes += sum(map(len, frames))
        if nbytes >= ASIDE_BYTES:
            self._turns.append((arrivals, self._copy_aside(arrivals)))
            self._hear_turns()
        elif self._turns:  # They keep their place, so that a cancellation cannot overtake its job.
            self._turns[-1][0].extend(arrivals)
        else:
            _hear(arrivals)
        return bool(arrivals)

    def _copy_aside(self, arrivals: list[Arrival]) -> Future[None]:
        pairs = [pair for arrival in arrivals if (pair := arrival.peer.reserve(arrival))]
        copy = self._copiers.submit(payload.write_bytes, pairs)
        copy.add_done_callback(lambda _: self._copied.ring())
        return copy

    def _on_copied(self) -> None:
        self._copied.clear()
        self._hear_turns()

    def _hear_turns(self) -> None:
        while self._turns and (self._turns[0][1].done() or len(self._turns) > TURNS_ASIDE):
            arrivals, copy = self._turns.popleft()
            copy.result()
            _hear(arrivals)


def _hear(arrivals: list[Arrival]) -> None:
    for arrival in arrivals:
        arrival.peer.hear(arrival)
