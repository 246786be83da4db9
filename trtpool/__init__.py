"""Serve TensorRT engines from Python at the engine's own speed."""

from trtpool.errors import PoolError

__version__ = "0.1.0"
__all__ = ["PoolError"]
