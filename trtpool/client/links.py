"""The two ways to reach a pool. Each offers a descriptor to poll, `send`, `receive` and `close`."""

import contextlib
import io
import secrets
import socket
import threading
from collections import deque
from pathlib import Path
from typing import Any

import msgpack

from trtpool import linux
from trtpool.address import Address
from trtpool.channel import Channel
from trtpool.protocol import Message

CONNECT_SECONDS = 3.0
_REFUSED = "it refused the connection; check `key` and `server_key` against its `curve:` section"


class UnixLink:
    shares_memory = True
    silence_seconds = 15.0
    """The pool pings every two seconds, so after this long it is frozen."""

    def __init__(self, path: Path) -> None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(str(path))
        except OSError:
            connection.close()
            raise
        self._channel = Channel(connection)
        self._pack = msgpack.Packer().pack
        self.fileno = self._channel.fileno
        self.receive = self._channel.receive
        self.close = self._channel.close

    def send(self, message: Message, attachment: io.FileIO | None = None) -> None:
        self._channel.send(self._pack(message), attachment)

    def flush(self, wait: bool) -> bool:
        """True once all is sent."""
        if wait:
            self._channel.wait_until_sent(self.silence_seconds)
        return self._channel.flush()

    def interrupt(self) -> None:
        """End the connection, and wake every thread that is polling it."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)


class TcpLink:
    """A ZeroMQ socket belongs to one thread, so this has its own, with a queue in each direction."""

    shares_memory = False
    silence_seconds = 120.0
    """Pings queue behind large results. A cut link is found much sooner, by the kernel."""

    def __init__(self, address: Address, key: Path | None, server_key: Path | None) -> None:
        import zmq

        from trtpool import tcp

        self._context = zmq.Context()
        dealer = self._context.socket(zmq.DEALER)
        try:
            tcp.configure(dealer, address.host)
            dealer.routing_id = b"c" + secrets.token_bytes(16)  # Nobody can guess it and be sent our results.
            dealer.sndhwm = dealer.rcvhwm = 0  # The pool's limits on a client bound both.
            dealer.reconnect_ivl = -1
            if key and server_key:
                tcp.use_secret(dealer, key)
                dealer.curve_serverkey = tcp.read_keys(server_key)[0]
            failures = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            monitor = dealer.get_monitor_socket(failures | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            dealer.connect(address.text)
        except BaseException as error:
            self._context.destroy(linger=0)
            if isinstance(error, zmq.ZMQError):
                raise OSError(error.errno, error.strerror) from None
            raise
        self._outgoing: deque[list[Any]] = deque()
        self._incoming: deque[Message] = deque()
        self._to_send, self._to_receive = linux.Bell(), linux.Bell()
        self._ended: OSError | None = None
        self.fileno = self._to_receive.fileno
        self._thread = threading.Thread(
            target=self._shuttle, args=(dealer, monitor), name="trtpool-tcp", daemon=True
        )
        self._thread.start()

    def send(self, message: Message, attachment: Any = None) -> None:
        if self._ended:
            raise self._ended
        header = msgpack.packb(message)
        self._outgoing.append([header] if attachment is None else [header, attachment])

    def flush(self, wait: bool) -> bool:
        if self._outgoing:
            self._to_send.ring()
        return True

    def receive(self) -> list[Message]:
        self._to_receive.clear()
        ended = self._ended
        messages = [self._incoming.popleft() for _ in range(len(self._incoming))]
        if ended:
            self._to_receive.ring()
            if not messages:
                raise ended
        return messages

    def interrupt(self) -> None:
        self._end("the connection was closed")

    def close(self) -> None:
        """After `interrupt`, or in a forked child, where the thread is gone."""
        self._thread.join()  # Or it could read a descriptor whose number has been reused.
        self._to_send.close()
        self._to_receive.close()

    def _end(self, reason: str) -> None:
        self._ended = self._ended or ConnectionError(reason)
        with contextlib.suppress(ValueError):  # Closed already.
            self._to_send.ring()
            self._to_receive.ring()

    def _shuttle(self, dealer: Any, monitor: Any) -> None:
        import zmq
        from zmq.utils.monitor import recv_monitor_message

        poller = zmq.Poller()
        for source in (dealer, monitor, self._to_send.fileno()):
            poller.register(source, zmq.POLLIN)
        reason, has_heard = "the connection was closed", False
        try:
            while not self._ended:
                ready = dict(poller.poll())
                if dealer in ready:
                    has_heard = True
                    self._take(*dealer.recv_multipart(copy=False))
                elif monitor in ready:
                    if recv_monitor_message(monitor)["event"] == zmq.EVENT_CLOSED:
                        reason = "nothing listens there"
                    elif not has_heard:
                        reason = _REFUSED
                    return
                self._to_send.clear()
                while self._outgoing:
                    with contextlib.suppress(zmq.Again):  # The link is down; the monitor will say why.
                        dealer.send_multipart(self._outgoing.popleft(), zmq.NOBLOCK, copy=False)
        finally:
            self._end(reason)
            self._context.destroy(linger=0)

    def _take(self, header: Any, result: Any = None) -> None:
        if result is None:
            unpacker = msgpack.Unpacker(use_list=False, read_size=len(header), max_buffer_size=0)
            unpacker.feed(header.buffer)
            self._incoming.extend(unpacker)
        else:
            self._incoming.append((*msgpack.unpackb(header.buffer)[:-1], result.buffer))
        self._to_receive.ring()
