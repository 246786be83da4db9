"""Load every model, and give each as many lanes as memory allows."""

import math
from collections.abc import Callable

from trtpool.errors import DeviceError, PoolError
from trtpool.logs import log
from trtpool.worker.model import Model
from trtpool.worker.orders import Orders

SPARE_GPU_MEMORY = 0.1
"""The share that extra lanes leave free."""


def load_models(orders: Orders, free_memory: Callable[[], float]) -> dict[str, Model]:
    """Every model gets its first lane before any gets a second."""
    models = {name: _load(name, orders) for name in orders.config.models}
    spare = SPARE_GPU_MEMORY * orders.gpu.memory if orders.gpu else 0
    lane_bytes = dict.fromkeys(models, 0.0)
    for _ in range(orders.credits - 1):
        for name, model in models.items():
            if (free := free_memory()) - lane_bytes[name] >= spare:
                try:
                    model.add_lane()
                    lane_bytes[name] = free - free_memory()
                except DeviceError:
                    free_memory()  # Raises if the error was fatal; otherwise memory ran out.
                    lane_bytes[name] = math.inf
    for name, model in models.items():
        if (lanes := len(model.runners)) < orders.credits:
            log.warning("GPU memory is short: model %r gets %d of %d lanes", name, lanes, orders.credits)
    return models


def _load(name: str, orders: Orders) -> Model:
    configs = orders.config.models
    try:
        return Model(
            name, configs[name], orders.gpu, orders.threads, len(configs) > 1, orders.verdicts.get(name)
        )
    except PoolError as error:
        raise type(error)(f"model {name!r}: {error}") from None
