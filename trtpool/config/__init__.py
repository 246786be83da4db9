"""pool.yaml, as typed and checked objects."""

from trtpool.config.build import BuildConfig
from trtpool.config.load import load_config, parse
from trtpool.config.model import ModelConfig
from trtpool.config.pool import PoolConfig

__all__ = ["BuildConfig", "ModelConfig", "PoolConfig", "load_config", "parse"]
