"""The seats of the HTTP and gRPC gateways, which are ordinary clients in processes of their own."""

from collections.abc import Callable
from typing import Any

import msgpack

from trtpool import protocol
from trtpool.channel import Channel
from trtpool.config import PoolConfig
from trtpool.gateway import launch
from trtpool.supervisor.children import Seat
from trtpool.supervisor.loop import Loop


class GatewaySeat(Seat):
    def __init__(
        self, loop: Loop, number: int, config: PoolConfig, listeners: launch.Listeners, address: str
    ) -> None:
        super().__init__(loop, f"gateway {number}", config.log, config.timeouts.start)
        self._arguments = (config, listeners, address)

    def body(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return _serve, self._arguments


def _serve(channel: Channel, config: PoolConfig, listeners: launch.Listeners, address: str) -> None:
    launch.serve(config, listeners, address, lambda: channel.send_now(msgpack.packb((protocol.READY,))))
