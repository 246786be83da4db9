"""Messages and file descriptors over a Unix stream socket.

ZeroMQ cannot pass descriptors, and does not tell at once when a peer has died. This does both.
"""

import array
import io
import select
import socket
from collections import deque

import msgpack

from trtpool import protocol
from trtpool.errors import ProtocolError
from trtpool.protocol import Message

_READ_BYTES = 128 << 10
_MAX_UNCLAIMED_FILES = 8
_ANCILLARY_BYTES = socket.CMSG_SPACE(4)
_RECEIVE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Channel:
    """Never blocks: what the socket does not take waits in an outbox until the next `flush`."""

    def __init__(self, connection: socket.socket, trusted: bool = True) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.fileno = connection.fileno
        self._trusted = trusted
        limits = {} if trusted else protocol.UNTRUSTED
        self._unpacker = msgpack.Unpacker(use_list=False, read_size=16 << 10, max_buffer_size=0, **limits)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._unparsed = 0
        self._files: deque[io.FileIO] = deque()
        self._outbox: deque[tuple[bytes | memoryview, io.FileIO | None]] = deque()

    def send(self, data: bytes, file: io.FileIO | None = None) -> bool:
        self._outbox.append((data, file))
        return self.flush()

    def send_now(self, data: bytes) -> None:
        self.send(data)
        self.wait_until_sent(30)

    def wait_until_sent(self, patience: float) -> None:
        """The one call that blocks, for as long as the peer takes something every `patience` seconds."""
        while not self.flush():
            poller = select.poll()
            poller.register(self, select.POLLOUT)
            if not poller.poll(patience * 1000):
                raise TimeoutError(f"it has read nothing for {patience:g} s")

    def flush(self) -> bool:
        """True once the outbox is empty. Raises OSError if the peer is gone."""
        outbox = self._outbox
        while outbox:
            data, file = outbox[0]
            try:
                if file is None:
                    sent = self.socket.send(data, _SEND_FLAGS)
                else:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
                    sent = self.socket.sendmsg([data], [rights], _SEND_FLAGS)
            except BlockingIOError:
                return False
            if sent == len(data):
                outbox.popleft()
            else:
                outbox[0] = memoryview(data)[sent:], None
        return True

    def receive(self) -> list[Message]:
        """The messages that one read completes. Raises OSError if the peer is gone."""
        try:
            size, ancillary, _, _ = self.socket.recvmsg_into([self._buffer], _ANCILLARY_BYTES, _RECEIVE_FLAGS)
        except BlockingIOError:
            return []
        for _, _, numbers in ancillary:
            self._keep_files(numbers)
        if not size:
            raise ConnectionResetError("the connection was closed")
        try:
            self._unpacker.feed(self._buffer[:size])
            messages = list(self._unpacker)
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise ProtocolError(f"a message is not valid: {error!r}") from None
        self._unparsed = 0 if messages else self._unparsed + size
        if self._unparsed > protocol.MAX_HEADER_BYTES and not self._trusted:
            raise ProtocolError(f"a message is longer than {protocol.MAX_HEADER_BYTES} bytes")
        return messages

    def _keep_files(self, numbers: bytes) -> None:
        for number in array.array("i", numbers):
            try:
                self._files.append(io.FileIO(number, "r+"))
            except OSError:  # A folder.
                socket.close(number)
        if len(self._files) > _MAX_UNCLAIMED_FILES:
            raise ProtocolError("descriptors came without their messages")

    def take_file(self) -> io.FileIO:
        """The descriptor that came with the message being handled."""
        if not self._files:
            raise ProtocolError("a segment came without its descriptor")
        return self._files.popleft()

    def close(self) -> None:
        self.socket.close()
        self._outbox = deque()  # Not cleared: another thread may be in the middle of `flush`.
        while self._files:
            self._files.pop().close()
