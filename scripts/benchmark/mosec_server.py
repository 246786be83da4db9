"""The Mosec service. ROUTES in the environment is JSON: [route, instances, batch size, runner], ..."""

import json
import os
import warnings
from typing import Any

import mosec

from scripts.benchmark import peer_clients
from scripts.benchmark.runner import Runner
from trtpool.tensors import Tensors


class Model(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        warnings.simplefilter("ignore")  # Mosec warns about each large request.
        self._runner = Runner(os.environ["RUNNER"])

    def deserialize(self, data: bytes) -> Tensors:
        return peer_clients.decode(data)

    def forward(self, data: Any) -> Any:
        requests = data if self.max_batch_size > 1 else [data]
        replies = [b"".join(peer_clients.encode(outputs)) for outputs in self._runner(requests)]
        return replies if self.max_batch_size > 1 else replies[0]

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    server = mosec.Server()
    for route, instances, batch_size, runner in json.loads(os.environ["ROUTES"]):
        env = [{"RUNNER": runner}] * instances
        server.append_worker(Model, instances, batch_size, max_wait_time=1, env=env, route=f"/{route}")
    server.run()
