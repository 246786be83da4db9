"""A pool client whose event loop stays awake for a lone caller; see `trtpool.spin`."""

import asyncio
import time
from typing import Any

from trtpool import AsyncPoolClient, spin
from trtpool.tensors import Tensors


class WakefulClient(AsyncPoolClient):
    _jobs = 0
    _awake_until = _crowded_until = 0.0

    async def infer(self, batch: Any, **options: Any) -> Tensors:
        now = time.monotonic()
        if self._jobs:  # Other callers keep the loop busy, and need the cores.
            self._crowded_until = now + 1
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
