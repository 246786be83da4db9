"""Arrays lent out of an arena instead of copied. Each gives its block back when it is dropped."""

import itertools
import os
import threading
from collections import deque
from typing import Any

import numpy as np

from trtpool import linux
from trtpool.arena import Arena
from trtpool.protocol import Block
from trtpool.tensors import ALIGNMENT, Array

LEND_FROM_BYTES = 256 << 10
"""Smaller results cost less to copy than to keep track of."""
MAX_LENT_BYTES = 512 << 20
"""A caller that keeps more results than this gets copies, so that it cannot hoard page-locked memory."""

_numbers = itertools.count()
_on_loan: dict[int, Array] = {}
_forking = threading.local()


def _before_fork() -> None:
    """Copied now, since the parent may change or free them before the child gets to run."""
    _forking.copies = {number: memory.copy() for number, memory in _on_loan.copy().items()}


def _unshare() -> None:
    """As with any array, neither process sees what the other writes after a fork."""
    copies = vars(_forking).pop("copies")
    while _on_loan:
        number, memory = _on_loan.popitem()
        content = copies.pop(number) if number in copies else memory.copy()
        linux.make_private(memory.ctypes.data, memory.nbytes)
        memory[:] = content


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: vars(_forking).clear(), after_in_child=_unshare
)


class Loan:
    """The owner of the arrays over one block. When the last of them is gone, the block is free again."""

    def __init__(self, lender: "Lender", block: Block, is_input: bool) -> None:
        self.lender, self.block, self.is_input = lender, block, is_input
        self._memory = np.frombuffer(lender.arena.view(block), np.uint8)
        self.__array_interface__ = self._memory.__array_interface__
        self._number = next(_numbers)
        if block[2]:
            _on_loan[self._number] = self._memory

    def __del__(self) -> None:
        # This can run in any thread, inside any lock, so it only leaves a note.
        _on_loan.pop(self._number, None)
        self.lender.returned.append((self.block, self.is_input))


class Lender:
    """Not thread-safe."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.returned: deque[tuple[Block, bool]] = deque()
        self._lent_bytes = 0

    def allocate(self, nbytes: int) -> Block:
        self.take_back()
        return self.arena.allocate(nbytes)

    def take_back(self) -> None:
        while self.returned:
            block, is_input = self.returned.popleft()
            self.arena.free(block)
            self._lent_bytes -= 0 if is_input else block[2]

    def new_buffer(self, nbytes: int) -> Array:
        return np.asarray(Loan(self, self.allocate(nbytes), is_input=True))

    def keep_result(self, block: Block, nbytes: int) -> Any:
        """The first `nbytes` of a block, as a buffer for the caller to keep. The block is no longer ours."""
        if nbytes >= LEND_FROM_BYTES and self._lent_bytes < MAX_LENT_BYTES:
            self._lent_bytes += block[2]
            return np.asarray(Loan(self, block, is_input=False))
        copy = bytearray(self.arena.view(block)[:nbytes])
        self.arena.free(block)
        return copy

    def locate(self, array: Array) -> Block | None:
        """Where the array lies, if it is in one of our buffers and a worker can read it as it is."""
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if (
            type(owner) is not Loan
            or owner.lender is not self
            or not owner.is_input
            or not array.flags.c_contiguous
        ):
            return None
        offset = array.ctypes.data - owner.__array_interface__["data"][0]
        return None if offset % ALIGNMENT else (owner.block[0], owner.block[1] + offset, array.nbytes)
