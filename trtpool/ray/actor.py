"""A pool that belongs to one Ray actor."""

import ray

from trtpool import Pool
from trtpool.config import PoolConfig
from trtpool.errors import ConfigError


def start_pool(config: PoolConfig) -> Pool:
    """A pool on the GPUs that Ray gave this actor, or on the CPU if it gave none.

    The config's addresses and GPU numbers describe one machine, which several actors may now share.
    """
    gpus = len(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))
    if not gpus and isinstance(config.devices, tuple):
        raise ConfigError(f"devices: {list(config.devices)} asks for GPUs, but Ray gave none; set num_gpus=1")
    devices = tuple(range(gpus)) if gpus and config.devices != "cpu" else "cpu"
    own = {"devices": devices, "listen": (), "curve": None, "http": None, "grpc": None}
    return Pool(config.model_copy(update=own))
