"""A pool client whose event loop stays awake for a lone caller; see `trtpool.spin`."""

import asyncio
import time
from typing import Any

from trtpool import AsyncPoolClient, spin
from trtpool.tensors import Tensors

CROWDED_SECONDS = 1.0
"""For this long after two jobs overlap, the loop does not poll: busy callers need the cores."""


class WakefulClient(AsyncPoolClient):
    _jobs = 0
    _awake_until = _crowded_until = 0.0

    async def infer(self, batch: Any, **options: Any) -> Tensors:
        now = time.monotonic()
        if self._jobs:
            self._crowded_until = now + CROWDED_SECONDS
        elif now > self._crowded_until:
            if not self._awake_until:
                asyncio.get_running_loop().call_soon(self._turn)
            self._awake_until = now + spin.SECONDS
        self._jobs += 1
        try:
            return await super().infer(batch, **options)
        finally:
            self._jobs -= 1

    def _turn(self) -> None:
        if time.monotonic() < self._awake_until:
            asyncio.get_running_loop().call_soon(self._turn)
        else:
            self._awake_until = 0.0
