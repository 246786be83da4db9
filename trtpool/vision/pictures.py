"""The client's side of an `image:` model: whatever the caller has, as a list of uint8 arrays."""

import os
from pathlib import Path

import numpy as np

from trtpool.errors import InputError
from trtpool.tensors import Array

MAX_FILE_BYTES = 1 << 30


def gather(batch: object) -> list[Array]:
    """Each picture as a 1-D array of encoded bytes, or as (height, width, channels) pixels in BGR order.

    Files are read here, with the caller's rights: the pool never opens a path that a client names.
    """
    if isinstance(batch, np.ndarray) and (batch.ndim == 4 or (batch.ndim == 1 and batch.dtype.kind in "UOT")):
        batch = list(batch)
    pictures = []
    for index, item in enumerate(batch if isinstance(batch, list | tuple) else [batch]):
        try:
            pictures.append(as_picture(item))
        except InputError as error:
            raise InputError(f"picture {index}: {error}") from None
    return pictures


def as_picture(item: object) -> Array:
    if isinstance(item, str | os.PathLike):
        item = _read(Path(item))
    if isinstance(item, bytes | bytearray):
        item = np.frombuffer(item, np.uint8)
    elif isinstance(item, memoryview):
        item = np.asarray(item)
    if not isinstance(item, np.ndarray):
        raise InputError(f"expected encoded bytes, a path or an OpenCV array, but got {type(item).__name__}")
    if item.dtype != np.uint8:
        raise InputError(
            f"pixels must be uint8, but got {item.dtype}; the model's `image:` section does the scaling"
        )
    if item.size == 0:
        raise InputError("it is empty")
    if item.ndim == 2:
        return item[:, :, None]
    if item.ndim == 1 or (item.ndim == 3 and item.shape[2] in (1, 3, 4)):
        return item
    raise InputError(f"pixels must be (height, width) or (height, width, 1, 3 or 4), but got {item.shape}")


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot read {str(path)[:300]!r}: {reason}") from None
