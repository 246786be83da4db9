"""An HTTP request's body, read piece by piece under a size limit."""

import zlib
from collections.abc import Awaitable, Callable, Mapping

from trtpool.errors import InputError
from trtpool.gateway.refusals import TooLargeError

Receive = Callable[[], Awaitable[bytes]]
"""Gives the next piece of a body, and b"" at its end."""

_INFLATE_STEP = 1 << 18


class Body:
    def __init__(self, receive: Receive, headers: Mapping[str, str], limit: int) -> None:
        self._receive = receive
        self._limit = limit
        self.received = 0
        self._piece = memoryview(b"")
        self._length = header_number(headers, "Content-Length")
        self._check_limit(self._length or 0)
        encoding = headers.get("Content-Encoding", "identity").lower()
        if encoding in ("gzip", "deflate"):
            self._receive, self._length = _inflating(receive), None
        elif encoding != "identity":
            raise InputError(f"Content-Encoding must be gzip or deflate, not {encoding!r}")

    def expect(self, size: int) -> None:
        """Raise unless `size` more bytes can follow. Call it before setting memory aside for them."""
        end = self.received - len(self._piece) + size
        if self._length is not None and end > self._length:
            raise _too_short()
        self._check_limit(end)

    async def read(self, size: int | None = None) -> bytes:
        """Exactly `size` bytes, or all that is left."""
        if size is not None:
            self.expect(size)
        missing, pieces = self._limit + 1 if size is None else size, []
        while missing and (piece := await self._take(missing)):
            pieces.append(piece)
            missing -= len(piece)
        if missing and size is not None:
            raise _too_short()
        return b"".join(pieces)

    async def read_into(self, target: memoryview) -> None:
        """Each piece is copied as it arrives, while it is still in the processor's cache."""
        while target:
            if not (piece := await self._take(len(target))):
                raise _too_short()
            target[: len(piece)] = piece
            target = target[len(piece) :]

    async def at_end(self) -> bool:
        return not await self._take(1)

    async def _take(self, most: int) -> memoryview:
        if not self._piece and self.received != self._length:
            self._piece = memoryview(await self._receive())
            self.received += len(self._piece)
            self._check_limit(self.received)
        taken, self._piece = self._piece[:most], self._piece[most:]
        return taken

    def _check_limit(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(f"the request is larger than gateway.max_body, {self._limit} bytes")


def header_number(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 20):
        raise InputError(f"{name} must be a number of bytes, not {text!r}")
    return None if text is None else int(text)


def _inflating(receive: Receive) -> Receive:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either wrapper, gzip's or zlib's

    async def inflated() -> bytes:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or await receive()
            try:
                if piece := inflater.decompress(packed, _INFLATE_STEP):
                    return piece
            except zlib.error as error:
                raise InputError(f"the body does not match its Content-Encoding: {error}") from None
            if not packed and not inflater.eof:
                raise _too_short()
        return b""

    return inflated


def _too_short() -> InputError:
    return InputError("the body is shorter than the sizes in its headers and binary_data_size add up to")
