"""Batched JPEG decoding with nvJPEG, on the GPU's hardware decoders where it has them.

nvImageCodec wraps the same library, but hands the GIL over several times per picture, which lanes
then fight for. Here a batch is one call, in the worker's own context and into its own buffer.
"""

import ctypes
import logging
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from trtpool.errors import DeviceError
from trtpool.vision.jpeg import Header

log = logging.getLogger(__name__)

HARDWARE, CUDA = 3, 2
"""nvjpegBackend_t: the dedicated decoders of data-centre GPUs, or CUDA kernels."""
SMOOTH_CHROMA = 1 << 5
"""Interpolate colour as libjpeg does, so that the CPU and the GPU see the same picture."""

_INTERLEAVED_BGR = 6
_SIDES = range(64, 16_385)


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except DynamicLibNotFoundError:
        log.warning("JPEGs will be decoded on the CPU; for the GPU to do it, `pip install nvidia-nvjpeg`")
        return None


def takes(header: Header) -> bool:
    """One picture that nvJPEG refuses fails its whole batch, so it gets only the common kinds."""
    return header.plain and header.width in _SIDES and header.height in _SIDES


class JpegDecoder:
    """For one thread at a time, in the context that was current when it was made."""

    def __init__(
        self, nvjpeg: ctypes.CDLL, backends: Sequence[int] = (HARDWARE, CUDA), flags: int = SMOOTH_CHROMA
    ) -> None:
        self._nvjpeg, self._handle, self._state = nvjpeg, c_void_p(), c_void_p()
        for self.backend in backends:
            status = nvjpeg.nvjpegCreateEx(self.backend, None, None, flags, byref(self._handle))
            if not status:
                break
        if status := status or nvjpeg.nvjpegJpegStateCreate(self._handle, byref(self._state)):
            raise DeviceError(f"nvJPEG cannot start (nvjpegStatus_t {status})")

    def decode(self, files: Sequence[bytes], targets: Sequence[tuple[int, int]], stream: int) -> bool:
        """Queue BGR pixels for each (address, bytes per line). False if nvJPEG refuses the batch.

        The caller must wait for the stream before the next call.
        """
        count = len(files)
        images = np.zeros((count, 2, 4), np.uint64)  # nvjpegImage_t: four addresses, then four pitches
        images[:, :, 0] = targets
        data, lengths = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files))
        self._in_flight = data, lengths, images
        return not (
            self._nvjpeg.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _INTERLEAVED_BGR)
            or self._nvjpeg.nvjpegDecodeBatched(
                self._handle, self._state, data, lengths, images.ctypes, c_void_p(stream)
            )
        )

    def close(self) -> None:
        self._nvjpeg.nvjpegJpegStateDestroy(self._state)
        self._nvjpeg.nvjpegDestroy(self._handle)
