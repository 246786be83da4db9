"""Arrays lent out of an arena instead of copied. Each gives its block back when it is dropped."""

import os
from collections import deque
from typing import Any

import numpy as np

from trtpool.arena import Arena
from trtpool.protocol import Block
from trtpool.tensors import ALIGNMENT, Array

LEND_FROM_BYTES = 256 << 10
"""Smaller results cost less to copy than to keep track of."""
MAX_LENT_BYTES = 512 << 20
"""A caller that keeps more results than this gets copies, so that it cannot hoard page-locked memory."""

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Loan:
    """The owner of the arrays over one block. When the last of them is gone, the block is free again."""

    def __init__(self, lender: "Lender", block: Block, is_input: bool) -> None:
        self.lender, self.block, self.is_input = lender, block, is_input
        self._memory = np.frombuffer(lender.arena.view(block), np.uint8)
        self.__array_interface__ = self._memory.__array_interface__
        self._forks = _forks

    def __del__(self) -> None:
        # This can run in any thread, inside any lock, so it only leaves a note. A result that was alive
        # at a fork is never reused: the child has it too, in the very same pages.
        if self.is_input or self._forks == _forks:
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
