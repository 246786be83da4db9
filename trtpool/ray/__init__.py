"""One pool.yaml across a Ray cluster. Ray places, replaces and scales the pools; they never meet."""

from importlib.util import find_spec

if not find_spec("ray"):
    raise ModuleNotFoundError(
        "trtpool.ray needs Ray; install it with: pip install 'trtpool[ray]'", name="ray"
    )

from trtpool.ray.data import PoolPredictor
from trtpool.ray.serve import app

__all__ = ["PoolPredictor", "app"]
